site_name: tnlib
theme: readthedocs
extra_css: [tables.css]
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
  - Begin: [index.md, choosing.md, glossary.md]
  - Tables and series: [tables.md, explanations.md, densities.md]
  - Torch layers: [models.md, rpn.md, interdependence.md, training.md, concepts.md]
  - Smaller models: [pruning.md, compression.md]
  - Keeping a model: [checkpoints.md, export.md]
  - Porting: [from-tensorkrowch.md, from-tinybig.md]
  - Looking up: [reference.md, limits.md, performance.md, accuracy.md, changelog.md]
  - Changing tnlib: [contributing.md, architecture.md]
