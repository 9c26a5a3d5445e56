site_name: rvfs-jax
strict: true
theme: readthedocs
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options: { warnings: false }
nav:
  - index.md
  - Start: [tutorial.md, from-a-rule.md, from-a-table.md, suitability.md, protocol.md, environments.md]
  - Use: [command-line.md, runs.md, planning.md, costs.md, held-out.md, memory.md, exporting.md, studies.md, devices.md, kernels.md, learners.md]
  - Algorithms: [rvfs.md, sweep.md, stream.md, search.md, values.md, exo-and-simgolf.md]
  - Evidence: [results.md, speed.md, paper.md, theory.md]
  - Reference: [reference.md, glossary.md, contributing.md]
