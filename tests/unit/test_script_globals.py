"""How a script's globals reach a worker. This process plays the script, and a child runs the calls."""

import gc
import pickle
import subprocess
import sys
from concurrent.futures import Future
from textwrap import dedent
from types import ModuleType

import pytest

from sublet.futures import pickling
from sublet.futures.parts import Parts
from sublet_worker.script import initialize

WORKER = """
def serve():
    import pickle, sys
    from sublet_worker import calls

    def ask(message):
        pickle.dump(message, sys.stdout.buffer)
        sys.stdout.flush()
        return pickle.load(sys.stdin.buffer)

    runner = calls.CallRunner(lambda part: part.data or ask(part))
    call = ask(None)
    while call:
        call = ask(runner.run(call)[0])
serve()
"""


class Script:
    def __init__(self, worker):
        self.worker, self.main, self.parts, self.fetched = worker, ModuleType("__main__"), Parts(), 0
        pickle.load(worker.stdout)

    def run(self, source):
        exec(dedent(source), vars(self.main))
        return self.main

    def ask(self, message):
        pickle.dump(message, self.worker.stdin)
        self.worker.stdin.flush()
        return pickle.load(self.worker.stdout)

    def call(self, function, *args):
        packed, future = pickling.pack((function, args, {}), parts=self.parts), Future()
        answer = self.ask(packed.data)
        while not isinstance(answer, bytes):
            self.fetched += 1
            answer = self.ask(self.parts.piece(answer.digest, 0))
        pickling.set_result(future, answer)
        return future.result()


@pytest.fixture
def script(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", WORKER], stdin=-1, stdout=-1) as worker:
        made = Script(worker)
        monkeypatch.setitem(sys.modules, "__main__", made.main)
        yield made
        pickle.dump(None, worker.stdin)


def test_each_way_of_caching_a_model_loads_it_once(script):
    main = script.run("""
        import functools, threading
        LOADS, MODEL, CACHE, LOCK, LOCAL = [], None, {}, threading.Lock(), threading.local()
        def load(name):
            LOADS.append(name)
            return name
        def in_global():
            global MODEL
            with LOCK:
                MODEL = MODEL or load("global")
        @functools.lru_cache(maxsize=2)
        def cached(name):
            return load(name)
        def in_default(memo={}):
            return memo.get(0) or memo.setdefault(0, load("default"))
        class Holder:
            model = None
            @classmethod
            def get(cls):
                cls.model = cls.model or load("class")
            @functools.cached_property
            def lazy(self):
                return load("property")
            @functools.cache
            def method(self):
                return load("method")
        HOLDER = Holder()
        def task(_):
            in_global(), cached("lru"), in_default(), Holder.get(), HOLDER.lazy, HOLDER.method()
            CACHE[0] = CACHE.get(0) or load("dict")
            LOCAL.model = getattr(LOCAL, "model", None) or load("local")
            return LOADS
    """)
    once = ["global", "lru", "default", "class", "property", "method", "dict", "local"]
    assert [script.call(main.task, it) for it in (1, main.Holder(), main.Holder)] == [once] * 3
    assert (script.call(main.cached, "lru"), script.call(lambda it: it.cache_info().hits, main.cached)) == (
        "lru",
        3,
    )
    assert (main.LOADS, main.Holder.model) == ([], None)


def test_a_task_sees_what_the_script_has_changed_or_defined_again(script):
    cell = """
        def scale(x): return {0} * x
        class Rule:
            def apply(self, x): return x + {0}
        STEPS, RULE = [scale], Rule()
    """
    main = script.run("RATES = [1]\ndef task(): return scale(1), STEPS[0](1), RULE.apply(0), sum(RATES)")
    script.run(cell.format(2))
    assert script.call(main.task) == (2, 2, 2, 1)
    script.run("RATES.append(4)\ndef scale(x): return 9")
    assert script.call(main.task) == main.task() == (9, 2, 2, 5)
    script.run(cell.format(3))
    assert script.call(main.task) == (3, 3, 3, 5)


def test_the_script_replaces_a_global_that_a_task_assigned_but_not_one_of_the_initializer_s(script):
    main = script.run("""
        def assign(name): globals()[name] = "the worker's"
        def task(): return model, score
    """)
    script.call(initialize, main.assign, ("model",))
    script.call(main.assign, "score")
    for value in (None, 1):
        main.model = main.score = value
        assert script.call(main.task) == ("the worker's", value)


def test_globals_that_share_an_object_still_do(script):
    main = script.run("""
        import numpy
        class Model:
            def __init__(self): self.weights = numpy.zeros(1)
        MODEL, OTHER = Model(), numpy.zeros(1)
        OPTIMIZER = {"weights": MODEL.weights}
        def look(): return MODEL.weights[0]
        def mark(): OTHER[0] = 7
        def read(model=MODEL): return model.weights[0]
        def step():
            OPTIMIZER["weights"] += 1
            return look(), read(), OTHER[0], isinstance(MODEL, Model)
    """)
    assert (script.call(main.look), script.call(main.mark)) == (0, None)
    assert [script.call(it) for it in (main.step, main.look, main.step)] == [
        (1, 1, 7, True),
        1,
        (2, 2, 7, True),
    ]


def test_results_are_instances_of_the_script_s_own_classes(script):
    main = script.run("""
        import abc, dataclasses, enum, typing
        class Colour(enum.Enum):
            RED = 1
        class Base(abc.ABC):
            class Inner: ...
            def __init_subclass__(cls): KINDS[cls.__name__] = cls
        KINDS = {}
        @dataclasses.dataclass(frozen=True)
        class Score(Base):
            colour: Colour = Colour.RED
            def double(self): return FACTOR * 2
        class Pair(typing.NamedTuple):
            score: Score
        class Lost(Exception): ...
        Base.best, FACTOR = Score, 1
        def task(fail):
            if fail: raise Lost(Colour.RED)
            return Pair(Score()), Base.Inner(), Base.best is Score is KINDS["Score"]
    """)
    pair, inner, same = script.call(main.task, False)
    assert (type(pair), pair.score, type(inner), same) == (main.Pair, main.Score(), main.Base.Inner, True)
    main.FACTOR = 4
    assert pair.score.double() == 8
    with pytest.raises(main.Lost):
        script.call(main.task, True)


def test_a_large_global_is_fetched_once_and_not_kept_after_its_tasks(script):
    main = script.run("TABLE = bytes(100_000)\ndef task(): return len(TABLE)")
    assert ([script.call(main.task) for _ in range(3)], script.fetched) == ([100_000] * 3, 1)
    first, second = (pickling.pack(main.task, parts=script.parts) for _ in range(2))
    assert (len(first.data) < 2000, first.held[0] is second.held[0]) == (True, True)
    del first, second
    gc.collect()
    assert not script.parts._held


def test_a_global_that_cannot_be_pickled_fails_only_the_tasks_that_use_it(script):
    main = script.run("""
        ROWS = (n for n in [1])
        class Reader:
            rows = ROWS
        def task(use): return eval(use, {"it": ROWS}) if use else "unused"
    """)
    assert script.call(main.task, None) == "unused"
    for use in ("next(it)", "it.close", "bool(it)", "it == 1", "f'{it}'", "1 in it", "it"):
        with pytest.raises(pickle.PicklingError, match=r"global 'ROWS' could not be sent.*generator"):
            script.call(main.task, use)
    with pytest.raises(TypeError, match="the script's global 'Reader'"):
        script.call(main.Reader)
