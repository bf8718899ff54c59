"""What a checkpoint's files hold, as docs/formats/checkpoint.md describes it. Nothing here opens a file.

names.py        the names of folders and files.
manifest.py     the manifest, which lists a checkpoint's files and their checksums.
codec.py        turns a state into JSON and tensors, and back.
tensor_file.py  where each tensor lies in a safetensors file.
"""
