site_name: tfweighted
site_dir: .build/site
strict: true
use_directory_urls: false
exclude_docs: "*.py\n__pycache__"
hooks: [docs/hooks.py]
validation:
  links: {anchors: warn, unrecognized_links: warn}
  nav: {omitted_files: warn}
theme:
  name: readthedocs
  highlightjs: false
extra_css: [style.css]
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true, toc_depth: 2}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/examples.py]
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - recipes.md
      - fine_tuning.md
      - reinforcement.md
      - migration.md
  - Guides:
      - weights.md
      - losses.md
      - own_losses.md
      - metrics.md
      - models.md
      - distributed.md
      - normalize.md
      - head.md
  - Reference:
      - reference/tfweighted.md
      - reference/losses.md
      - reference/keras.md
      - reference/testing.md
      - glossary.md
  - Project:
      - benchmarks.md
      - architecture.md
      - changelog.md
