"""Finding weights, on this machine or on the Hugging Face hub.

sources.py              `read_model`: reads a config and a flow network's weights from any name or path.
cards.py                what a model card says of a model, and its licence.
weight_files.py         where the published files are, and downloading them or writing a copy.
transformers_models.py  loads and saves models of the `transformers` library.
"""
