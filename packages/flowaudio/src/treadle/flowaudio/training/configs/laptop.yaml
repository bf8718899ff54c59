# The defaults: 3.2 million parameters, a log-mel codec and encoders without weights. See them all with --show-config.
