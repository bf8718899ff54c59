"""From a folder of media and captions to a store of features."""
