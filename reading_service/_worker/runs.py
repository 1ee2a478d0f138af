"""The earlier place of `Result`."""

from reading_service._worker.results import Result as Result
