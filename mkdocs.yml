site_name: metabayes-jax
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, metabayes_jax]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes]

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_named_value: false}

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - curves.md
      - forecasts.md
      - differences.md
      - tables.md
      - decisions.md
      - evaluation.md
      - models.md
      - dynamics.md
      - row-latents.md
      - methods.md
      - learned-features.md
      - classification.md
      - baselines.md
      - bayesian-baselines.md
      - learning.md
      - pure-functions.md
      - large-tables.md
      - scale.md
  - Worked examples:
      - how-to/demand.md
      - how-to/experiments.md
      - how-to/meta-analysis.md
      - how-to/next-measurement.md
      - how-to/tuning.md
  - command-line.md
  - API reference:
      - api/index.md
      - api/fitting.md
      - api/prior.md
      - api/methods.md
      - api/evaluation.md
      - api/baselines.md
      - api/kernels.md
      - api/extend.md
  - limits.md
  - file-format.md
  - Maths:
      - maths.md
      - The Gaussian process: process.md
      - grid.md
      - modes.md
  - Studies:
      - benchmarks.md
      - studies/arena.md
      - studies/forecasts.md
      - studies/families.md
      - studies/tables.md
      - studies/calibration.md
      - studies/decisions.md
      - studies/dynamics.md
      - studies/speed.md
      - studies/bodyfat.md
      - studies/learning.md
      - studies/sinusoid.md
      - studies/omniglot.md
      - studies/navigation.md
      - studies/bilevel.md
  - architecture.md
  - changelog.md
