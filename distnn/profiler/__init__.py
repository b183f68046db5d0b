"""Time by op and by collective, with `torch.profiler`'s API."""

from distnn.profiler.api import ProfilerActivity, profile, record_function, supported_activities
from distnn.profiler.schedules import ProfilerAction, schedule
from distnn.profiler.traces import tensorboard_trace_handler

__all__ = [
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "record_function",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
