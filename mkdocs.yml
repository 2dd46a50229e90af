# `make docs` builds the site with Zensical, which reads this format.
site_name: Roundel
site_description: Train one model on many processes, GPUs and hosts
site_dir: build/site
use_directory_urls: false  # So that the pages open from the folder, without a server.

theme:
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_docstring_functions: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - tutorial.md
      - alternatives.md
      - glossary.md
  - Guides:
      - fine-tuning.md
      - training.md
      - data.md
      - checkpoints.md
      - memory.md
      - compression.md
      - diloco.md
      - clusters.md
      - elastic.md
      - notebooks.md
      - monitoring.md
      - timeline.md
      - troubleshooting.md
  - Coming from:
      - torch-distributed.md
      - horovod.md
      - keras.md
      - tensorflow.md
      - kvstore.md
      - ray.md
  - In depth:
      - launching.md
      - collectives.md
      - gpus.md
      - devices.md
      - sharding.md
      - scaling.md
      - architecture.md
  - Look up:
      - reference.md
      - settings.md
      - benchmarks.md
