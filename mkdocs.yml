site_name: rlme
site_description: Post-train a language model from a question in plain words instead of labels.
hooks: [docs/site_hooks.py]
use_directory_urls: false  # so that the site also opens from a folder, with no server
exclude_docs: "*.py\n__pycache__/"
not_in_nav: source/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default fonts are fetched from another site
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Overview: index.md
  - Tutorials:
      - Your first model: tutorial.md
      - A model that uses a tool: tutorial-tools.md
  - Understand:
      - How rlme learns: concepts.md
      - How rlme checks a run: checks.md
      - Glossary: glossary.md
  - How to:
      - Train on your own question: own-question.md
      - Load your data: data.md
      - Choose and check a judge: judges.md
      - Use a rubric or a reward model: judge-kinds.md
      - Use a hosted judge: endpoints.md
      - Choose or write a reward: rewards.md
      - Add tools or an environment: agents.md
      - Start from examples: supervised.md
      - Change how it trains: training.md
      - Compare and evaluate runs: conclusions.md
      - Chat, export and serve: serving.md
      - Resume a run: recovery.md
      - Fit a model on your card: gpus.md
      - Train on a cluster: scaling.md
      - Work from Python: python.md
      - Move from TRL or verl: trl.md
      - Troubleshoot: troubleshooting.md
  - Reference:
      - Commands: commands.md
      - Settings: settings.md
      - Python reference: api.md
      - The run folder: run-folder.md
      - Data formats: data-formats.md
      - The verifier: verifier.md
      - Models: models.md
      - From papers to settings: papers.md
      - The public interface: interface.md
  - Evidence:
      - Results: results.md
      - Speed: speed.md
      - MEL: mel.md
      - Looped models: looped.md
  - Develop:
      - Architecture: architecture.md
      - Contributing: contributing.md
