class FatalError(Exception):
    """The container has to end. The message is its last output, which the pod's status shows."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status
