"""The frozen parts around the flow network: a codec for sound, two encoders of video, and one of text.

interfaces.py         what a `FrozenCodec`, a `VideoEncoder` and a `TextEncoder` offer.
frozen_parts.py       `FrozenParts`: builds the four that a config names.
video_features.py     reads a video's frames and gives them to the two video encoders.
frames.py             `Frames`: a video that is in memory.
codecs.py             two codecs without weights, and MMAudio's.
custom_codec.py       `Codec`, which users subclass, and the part that holds and checks one.
small_encoders.py     the default encoders, which have no weights.
mmaudio_encoders.py   MMAudio's encoders: CLIP for text and for what a video shows, Synchformer for timing.
hub_encoders.py       any text or image model of `transformers` as an encoder.
tokenizer_encoder.py  a video `Tokenizer` as an encoder.
"""
