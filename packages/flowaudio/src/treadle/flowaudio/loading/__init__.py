"""Finding weights, on this machine or on the Hugging Face hub.

sources.py              `load_model`: reads a config and a flow network from any name or path.
hub.py                  where the published files are, and downloading them.
transformers_models.py  loads and saves models of the `transformers` library.
"""
