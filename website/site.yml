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
          - guides/trainloop-resume.md
          - guides/configs.md
          - guides/configs-own-command.md
      - Data:
          - guides/data.md
          - guides/data-shards.md
          - guides/data-sequences.md
      - Checkpoints:
          - guides/checkpointing.md
          - guides/checkpointing-loading.md
          - guides/checkpointing-distributed.md
          - guides/checkpointing-command.md
          - guides/checkpointing-importing.md
      - Callbacks:
          - guides/callbacks.md
          - guides/callbacks-logging.md
          - guides/callbacks-ema.md
          - guides/callbacks-writing.md
      - GPUs and clusters:
          - guides/gpus.md
          - guides/distributed.md
          - guides/distributed-large-models.md
          - guides/slurm.md
      - Experiments:
          - guides/experiments.md
          - guides/experiments-optimizers.md
          - guides/experiments-branches.md
          - guides/experiments-debugging.md
      - Video tokenizers:
          - guides/videotokenizer.md
          - guides/videotokenizer-commands.md
          - guides/videotokenizer-loading.md
          - guides/videotokenizer-wan.md
          - guides/videotokenizer-generators.md
          - guides/videotokenizer-diffusers.md
          - guides/videotokenizer-training.md
          - guides/videotokenizer-training-data.md
          - guides/videotokenizer-evaluation.md
          - guides/videotokenizer-export.md
      - Video files:
          - guides/video.md
          - guides/video-captions.md
          - guides/video-formats.md
      - Sound:
          - guides/flowaudio.md
          - guides/flowaudio-models.md
          - guides/flowaudio-data.md
          - guides/flowaudio-training.md
          - guides/flowaudio-finetuning.md
          - guides/flowaudio-evaluation.md
          - guides/flowaudio-networks.md
      - Sharing and extending:
          - guides/sharing.md
          - guides/extending.md
  - Coming from:
      - coming-from/comparison.md
      - coming-from/lightning.md
      - coming-from/hugging-face.md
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
      - Training loop: benchmarks/trainloop.md
      - Data: benchmarks/data.md
      - Checkpoints: benchmarks/checkpointing.md
      - Callbacks: benchmarks/callbacks.md
      - Video tokenizers: benchmarks/videotokenizer.md
      - Tokenizer training: benchmarks/videotokenizer-training.md
      - Sound generation: benchmarks/flowaudio.md
      - Sound training: benchmarks/flowaudio-training.md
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
