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
from sublet.futures.mapping import WithMap
from sublet.futures.parts import Parts
from sublet.futures.script_globals import SentGlobals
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
        self.sent = SentGlobals()
        pickle.load(worker.stdout)

    def run(self, source):
        exec(dedent(source), vars(self.main))
        return self.main

    def ask(self, message):
        pickle.dump(message, self.worker.stdin)
        self.worker.stdin.flush()
        return pickle.load(self.worker.stdout)

    def call(self, function, *args):
        packed, future = pickling.pack((function, args, {}), parts=self.parts, sent=self.sent), Future()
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


def test_globals_that_came_with_different_tasks_share_what_they_do_in_the_script(script):
    main = script.run("""
        WEIGHTS = [0]
        MODEL, OPTIMIZER = {"weights": WEIGHTS}, {"weights": WEIGHTS}
        def look(): return MODEL["weights"][0]
        def step(): OPTIMIZER["weights"][0] += 1
        def train(): return step() or look()
    """)
    assert [script.call(it) for it in (main.look, main.step, main.look, main.train)] == [0, None, 1, 2]
    main.MODEL["training"] = False
    assert [script.call(it) for it in (main.look, main.train)] == [0, 1]


def test_globals_that_came_apart_are_set_again_when_a_task_brings_them_together(script):
    main = script.run("""
        FIRST = SECOND = []
        def same(): return FIRST is SECOND
    """)
    script.sent = None
    for name in ("FIRST", "SECOND"):
        script.call(eval(f"lambda: {name}", vars(main)))
    assert script.call(main.same)


def test_a_sentinel_and_a_generator_of_numbers_are_not_copied(script):
    main = script.run("""
        import numpy
        MISSING, RANDOM = object(), numpy.random.default_rng(0)
        SAMPLER = {"random": RANDOM}
        def task(value=MISSING): return value is MISSING, RANDOM.random() != SAMPLER["random"].random()
    """)
    assert script.call(main.task) == (True, True)


def test_what_the_initializer_did_to_a_global_holds_after_the_global_is_replaced(script):
    main = script.run("""
        import os
        CONFIG, SCALE, RATES = {"size": 3}, [1], [1]
        MODEL = {"config": CONFIG, "weight": 0}
        class Table:
            rows = None
        def set_up(weight):
            os.runs = getattr(os, "runs", 0) + RATES[0]
            MODEL["weight"], Table.rows = weight, 5
            SCALE[0] *= 2
        def predict(): return MODEL["weight"] * SCALE[0], Table.rows
        def widen(): return MODEL["weight"] * CONFIG["size"]
        def runs(): return os.runs, RATES
    """)
    script.call(initialize, main.set_up, (7,))
    assert [script.call(it) for it in (main.predict, main.widen, main.predict)] == [(14, 5), 21, (14, 5)]
    main.CONFIG["size"] = 4
    assert script.call(main.widen) == 28
    main.Table.columns = 2
    assert script.call(main.predict) == (14, 5)
    main.RATES.append(2)  # the initializer only read it
    assert script.call(main.runs) == (4, [1, 2])


def test_an_initializer_that_fails_when_it_runs_again_leaves_no_global_half_prepared(script):
    main = script.run("""
        MODEL = {"size": 1}
        def set_up(): MODEL["weight"] = 1 / MODEL["size"]
        def task(): return MODEL.get("weight")
    """)
    script.call(initialize, main.set_up, ())
    main.MODEL["size"] = 0
    for _ in range(2):
        with pytest.raises(Exception, match="ZeroDivisionError"):
            script.call(main.task)


def test_a_task_finds_subclasses_overloads_and_the_globals_of_a_class_that_it_defines(script):
    main = script.run("""
        import functools
        RATE, KINDS = 1, []
        class Layer: ...
        class Dense(Layer): ...
        class Plugin:
            def __init_subclass__(cls, name): KINDS.append((name, cls))
        class Listed(type):
            def __new__(cls, name, *rest, **options):
                KINDS.append(name)
                return super().__new__(cls, name, *rest, **options)
        class Reader(Plugin, name="reader"): ...
        class Writer(metaclass=Listed): ...
        @functools.singledispatch
        def kind(value): return "any"
        @kind.register
        def _(value: int): return "int"
        def task():
            class Settings:
                rate = RATE
            return Settings.rate, Layer.__subclasses__(), kind(1), kind(""), KINDS
    """)
    assert script.call(main.task) == (1, [main.Dense], "int", "any", [("reader", main.Reader), "Writer"])
    main.RATE = 2
    assert script.call(main.task)[0] == 2


@pytest.mark.parametrize("items", [list, iter])
def test_a_map_pickles_each_global_once_and_the_next_map_sees_its_changes(script, items):
    class Direct(WithMap):
        def submit(self, fn, /, *args):
            (future := Future()).set_result(script.call(fn, *args))
            return future

    pickled = []

    class Data(list):
        def __reduce__(self):
            pickled.append(True)
            return list, (list(self),)

    main = script.run("def task(index): return DATA[index]")
    main.DATA = Data([1, 2, 3])
    assert (list(Direct().map(main.task, items(range(3)))), len(pickled)) == ([1, 2, 3], 1)
    main.DATA[0] = 4
    assert list(Direct().map(main.task, items(range(3)))) == [4, 2, 3]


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
