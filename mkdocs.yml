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
  - md_in_html # for the folded tables of the benchmark results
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
  - Start:
      - Overview: index.md
      - quickstart.md
      - quickstart.zh.md
      - migrating.md
      - examples.md
  - "Guides: recurrent networks":
      - recurrent.md
      - training-recurrent.md
      - batches.md
      - labelling.md
      - transcribing.md
      - reading-images.md
      - custom-cell.md
      - gradients.md
      - optimizers.md
      - plots.md
  - "Guides: using BERT":
      - checkpoints.md
      - classifying.md
      - entities.md
      - questions.md
      - embeddings.md
  - "Guides: pretraining":
      - pretraining.md
      - text.md
      - tokenizers.md
      - languages.md
      - scaling.md
  - "Guides: Transformers":
      - translating.md
      - seq2seq.md
      - attention.md
  - "Guides: production":
      - saving.md
      - export.md
      - streaming.md
      - troubleshooting.md
  - Reference:
      - performance.md
      - benchmark-results.md
      - limits.md
      - methods.md
      - compatibility.md
      - cache-format.md
  - API reference:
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
