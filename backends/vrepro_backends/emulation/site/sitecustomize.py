"""Python runs this at start-up, so servers, scripts and their children all see the described GPU."""

from vrepro_backends.emulation.startup import describe_gpu

describe_gpu()
