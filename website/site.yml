# Zensical's settings. build.py copies them to build/, and adds the packages' sources and a page for each example.
site_name: Treadle
docs_dir: pages
site_dir: site

nav:
  - Home:
      - index.md
      - Overview: overview.md
      - Install: install.md
      - Troubleshooting: troubleshooting.md
  - Tutorials:
      - tutorials/survive-a-kill.md
      - tutorials/video-generator.md
      - tutorials/sound.md
  - Guides:
      - Training:
          - guides/trainloop.md
          - guides/data.md
          - guides/callbacks.md
          - guides/experiments.md
          - guides/configs.md
      - GPUs and clusters:
          - guides/gpus.md
          - guides/distributed.md
          - guides/slurm.md
      - Checkpoints and models:
          - guides/checkpointing.md
          - guides/sharing.md
      - Video:
          - guides/videotokenizer.md
          - guides/videotokenizer-wan.md
          - guides/videotokenizer-training.md
          - guides/videotokenizer-evaluation.md
          - guides/videotokenizer-generators.md
          - guides/video.md
      - Sound:
          - guides/flowaudio.md
          - guides/flowaudio-training.md
      - Your own parts:
          - guides/extending.md
  - Coming from:
      - coming-from/lightning.md
      - coming-from/cosmos.md
      - coming-from/mmaudio.md
  - Reference:
      - Python:
          - trainloop: reference/trainloop.md
          - checkpointing: reference/checkpointing.md
          - callbacks: reference/callbacks.md
          - videotokenizer: reference/videotokenizer.md
          - flowaudio: reference/flowaudio.md
      - Command line:
          - reference/commands.md
          - reference/config-keys.md
      - Formats:
          - All formats: formats/README.md
          - formats/checkpoint.md
          - formats/model-folder.md
          - formats/run-folder.md
          - formats/shard-index.md
          - formats/tokens.md
          - formats/token-set.md
          - formats/feature-store.md
  - Examples:
      - examples/README.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/trainloop.md
      - benchmarks/data.md
      - benchmarks/checkpointing.md
      - benchmarks/callbacks.md
      - benchmarks/videotokenizer.md
      - benchmarks/videotokenizer-training.md
      - benchmarks/flowaudio.md
      - benchmarks/flowaudio-training.md
  - Project:
      - architecture.md
      - contributing.md
      - Changelogs:
          - trainloop: changelogs/trainloop.md
          - checkpointing: changelogs/checkpointing.md
          - callbacks: changelogs/callbacks.md
          - videotokenizer: changelogs/videotokenizer.md
          - flowaudio: changelogs/flowaudio.md

theme:
  font: false # The system's fonts, so that nothing is fetched.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/sun, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/moon, name: Switch to light mode }
extra_css: [style.css]
extra:
  polyfills: [iframe-worker.js]

# Only what GitHub renders too, and the definition lists of the generated pages.
markdown_extensions:
  def_list: {}
  tables: {}
  pymdownx.highlight: {}
  pymdownx.superfences: {}
  toc:
    permalink: true
    toc_depth: 4
    slugify: { object: pymdownx.slugs.slugify, kwds: { case: lower } } # The anchors that GitHub makes.

plugins:
  search: {}
  offline: {}
  mkdocstrings:
    handlers:
      python:
        options:
          allow_inspection: false
          docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
          docstring_section_style: list
          filters: []
          heading_level: 3
          inherited_members: true
          line_length: 88
          merge_init_into_class: true
          separate_signature: true
          show_root_heading: true
          show_root_members_full_path: true
          show_signature_annotations: true
          show_source: false
          signature_crossrefs: true
