"""Other libraries' simulators behind the protocol. Each library is imported only when it is used."""
