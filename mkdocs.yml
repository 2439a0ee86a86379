site_name: keras_seqlab
site_description: Recurrent networks, Transformers and BERT for Keras 3, on TensorFlow, JAX and PyTorch.
strict: true
use_directory_urls: false # so that the built pages open from disk
watch: [keras_seqlab]
exclude_docs: "*.py*"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code, and nothing is fetched
  navigation_depth: 2

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # reading the source is enough, so no backend is needed
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            extensions: [docs/api/keras_style.py]
            filters: ["!^_", "^__call__$", "!^(build$|compute_|on_|remat)", "!_config$"] # Keras calls the last ones
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false

nav:
  - index.md
  - Start:
      - quickstart.md
      - quickstart.zh.md
      - migrating.md
      - methods.md
      - limits.md
  - Recurrent networks:
      - recurrent.md
      - training-recurrent.md
      - custom-cell.md
      - labelling.md
      - transcribing.md
      - reading-images.md
      - batches.md
      - gradients.md
      - optimizers.md
      - plots.md
  - Transformers:
      - attention.md
      - seq2seq.md
      - translating.md
  - BERT:
      - text.md
      - tokenizers.md
      - languages.md
      - pretraining.md
      - checkpoints.md
      - classifying.md
      - embeddings.md
      - entities.md
      - questions.md
  - In production:
      - scaling.md
      - export.md
      - streaming.md
      - performance.md
      - compatibility.md
      - cache-format.md
  - API:
      - api/layers.md
      - api/models.md
      - api/data.md
      - api/losses.md
      - api/metrics.md
      - api/callbacks.md
      - api/decoding.md
      - api/optimizers.md
      - api/solvers.md
      - api/gradients.md
      - api/initializers.md
      - api/plots.md
