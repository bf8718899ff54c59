# The defaults: a continuous 4x8x8 video model of about a million parameters. See them all with --show-config.
