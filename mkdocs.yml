site_name: metaici
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site opens from its files.
hooks: [docs/hooks.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            extensions: [docs/hooks.py:Arguments]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            preload_modules: [closedloop_envs, metaici]
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Tutorials:
      - Retune a loop: docs/tutorials/retune.md
      - Learn a fleet: docs/tutorials/fleet.md
      - Train a policy: docs/tutorials/policy.md
      - Adapt in flight: docs/tutorials/payload.md
      - Score your own method: docs/tutorials/benchmark.md
  - Guide:
      - docs/reference/data.md
      - docs/guides/logs.md
      - The command: docs/guides/command.md
      - docs/guides/controllers.md
      - docs/guides/environments.md
      - docs/reference/tasks.md
      - docs/reference/families.md
      - docs/guides/learning.md
      - docs/guides/equations.md
      - docs/guides/models.md
      - docs/guides/trust.md
      - docs/guides/online.md
      - docs/guides/control.md
      - docs/guides/robots.md
      - docs/guides/tuning.md
      - docs/guides/reduced.md
  - Results:
      - docs/reference/benchmark.md
      - docs/reference/accuracy.md
      - docs/reference/performance.md
      - docs/reference/paper.md
      - benchmarks/README.md
  - Reference:
      - reference/metaici.md
      - reference/metaici.baselines.md
      - reference/metaici.reduced.md
      - reference/closedloop_envs.md
      - docs/explanation/architecture.md
      - CHANGELOG.md
