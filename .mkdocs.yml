site_name: tnlib
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
            heading_level: 3
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - concepts.md
  - models.md
  - rpn.md
  - training.md
  - tables.md
  - explanations.md
  - pruning.md
  - compression.md
  - export.md
  - checkpoints.md
  - performance.md
  - accuracy.md
  - architecture.md
  - from-tensorkrowch.md
  - from-tinybig.md
  - limits.md
  - reference.md
  - changelog.md
