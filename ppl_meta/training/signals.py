"""Defer termination signals until the current update has finished and a checkpoint is written."""

import signal
import threading
from types import FrameType
from typing import Any, Self

_TERMINATION_SIGNALS = signal.SIGINT, signal.SIGTERM


class DeferredSignals:
    """A context that defers the first SIGINT or SIGTERM. A second one takes effect immediately.

    SIGINT stops training, as does SIGTERM with its default handler. If the program has its own SIGTERM
    handler and that returns, training continues. submitit relies on this: it requeues a preempted job on the
    SIGUSR2 that follows.
    """

    def __init__(self) -> None:
        self.pending_signals: list[int] = []
        self._original_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in _TERMINATION_SIGNALS:
                if signal.getsignal(signal_number) is not signal.SIG_IGN:
                    self._original_handlers[signal_number] = (
                        signal.signal(signal_number, self._defer_signal) or signal.SIG_DFL
                    )
            if hasattr(signal, "SIGUSR2") and callable(handler := signal.getsignal(signal.SIGUSR2)):
                self._original_handlers[signal.SIGUSR2] = handler
                signal.signal(signal.SIGUSR2, self._defer_if_pending)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        must_stop = self.must_stop
        self._restore_handlers(*self._original_handlers)
        while error_type is None and self.pending_signals:
            signal.raise_signal(self.pending_signals.pop(0))
        if error_type is None and must_stop:
            raise KeyboardInterrupt  # the handler returned, but training is unfinished

    @property
    def must_stop(self) -> bool:
        """Whether a pending signal is SIGINT, or has no handler in the program."""
        return any(
            signal_number == signal.SIGINT or not callable(self._original_handlers[signal_number])
            for signal_number in self.pending_signals
        )

    def deliver_pending_signals(self) -> None:
        """Call the program's handlers, then defer later signals again. `must_stop` must be false."""
        self.__exit__(None)
        self.__enter__()

    def _restore_handlers(self, *signal_numbers: int) -> None:
        for signal_number in self._original_handlers.keys() & signal_numbers:
            signal.signal(signal_number, self._original_handlers[signal_number])

    def _defer_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        self.pending_signals.append(signal_number)
        self._restore_handlers(*_TERMINATION_SIGNALS)

    def _defer_if_pending(self, signal_number: int, frame: FrameType | None) -> None:
        # Without SIGTERM, SIGUSR2 announces the time limit, which a long update or validation could exceed.
        if self.pending_signals:
            self.pending_signals.append(signal_number)
        else:
            self._original_handlers[signal_number](signal_number, frame)
