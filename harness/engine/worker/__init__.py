"""The child process that runs user code and touches the device."""
