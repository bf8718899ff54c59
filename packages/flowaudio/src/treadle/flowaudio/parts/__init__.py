"""The frozen parts around the flow network: a codec for sound, two encoders of video, and one of text.

interfaces.py           what a `Codec`, a `VideoEncoder` and a `TextEncoder` offer.
frozen_parts.py         `FrozenParts`: builds the four that a config names.
video_features.py       reads a video's frames and gives them to the two video encoders.
mel_codec.py            the default codec, which has no weights.
small_encoders.py       the default encoders, which have none either.
vae_codec.py            MMAudio's codec.
clip_encoders.py        MMAudio's encoders of text and of what a video shows.
synchformer_encoder.py  MMAudio's encoder of when things happen.
hub_encoders.py         any text or image model of `transformers` as an encoder.
tokenizer_encoder.py    a video `Tokenizer` as an encoder.
"""
