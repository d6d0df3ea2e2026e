"""A stand-in for Beam's runner, which calls a job's steps in order."""

import pickle

from pipeline.runtime.beam import run_beam


def _sent(value):
    return pickle.loads(pickle.dumps(value))


class DirectFlow:
    def once(self, function, *arguments):
        return _sent(function(*arguments))

    def spread(self, function, *arguments):
        return _sent(list(function(*arguments)))

    def each(self, function, tasks, *arguments):
        return _sent([function(task, *arguments) for task in tasks])

    def each_merged(self, function, merge, tasks, *arguments):
        pairs = self.each(function, tasks, *arguments)
        return merge([first for first, _ in pairs]) if pairs else None, [rest for _, rest in pairs]


def run_directly(steps, beam_args=()):
    return run_beam(steps, beam_args) if beam_args else steps(DirectFlow())
