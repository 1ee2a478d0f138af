# The hooks find the pages and write the API reference, so neither a new page nor a new name is listed here.
site_name: DataLoader2
site_dir: build/site
strict: true
use_directory_urls: false # so that the site can be read from disk
exclude_docs: _site/
hooks: [docs/_site/pages.py, docs/_site/reference.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's rule, so that a link to a heading works in both places
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_site/doctests.py]
            docstring_options: { warnings: false }
            docstring_section_style: list
            filters: ["!^_", "^__(call|enter|getitem|iter|len|next)__$"]
            line_length: 80
            merge_init_into_class: true
            members_order: source
            preload_modules: [datapipes, reading_service]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
