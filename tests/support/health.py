"""A node's health in virtual time: real idle clocks, records and pulse schedule, and made-up measurements."""

from msgspec.structs import replace

from sublet.config.schema import Config, Harvest, Health
from sublet.contracts.base import encode
from sublet.contracts.health import Conditions, Copy, Run, Vitals
from sublet.contracts.sensor_link import Guest, Holds, PulseEnded
from sublet_sensor.drivers.interface import Identity, Sample
from sublet_sensor.health.node_health import HealthTracker
from sublet_sensor.health.pulse_schedule import PulseSchedule
from sublet_sensor.idle import IdleClock
from sublet_sensor.pulse.protocol import Began, Copied, Measured, Tried
from sublet_sensor.service import health_thresholds
from tests.support.samples import GIB, at, idle_rules

SOUND = Vitals(
    ecc_volatile=0, ecc_lifetime=0, remap_pending=False, temperature_c=35, clock_reasons=1, xids=()
)
EMPTY = Sample(
    processes=(),
    utilization_pct=0,
    memory_total_bytes=80 * GIB,
    memory_used_bytes=0,
    memory_free_bytes=80 * GIB,
)


def health_rules(**settings):
    return health_thresholds(
        Config(health=Health(**{"pulse": True} | settings), harvest=Harvest(idle_window=5))
    )


class Host:
    def __init__(self, count=2, model="NVIDIA H100", kept=None, boot="first", clock=0, hung=(), **settings):
        self.clock, self.model, self.pulses, self.hung = clock, model, [], set(hung)
        self.vitals, self.samples = [SOUND] * count, [EMPTY] * count
        self.passes = [[0.4] * 5] * count
        self.speed = lambda source, target: 370
        self.clocks = [IdleClock("n1", index, idle_rules(), clock) for index in range(count)]
        rules = health_rules(**settings)
        self.tracker = HealthTracker(PulseSchedule("n1", rules, "x"), rules, self.clocks, boot, kept or {})
        for index in set(range(count)) - self.hung:
            self.answer(index)
        self.hold()

    def answer(self, index, uuid=None):
        self.hung.discard(index)
        self.clocks[index].identify(Identity(uuid=uuid or f"GPU-{index}", model=self.model))
        return self

    def hold(self, *guests, **holds):
        for it in self.clocks:
            it.hold(Holds(guests=guests, **holds), self.clock)

    def set(self, index, **vitals):
        self.vitals[index] = replace(self.vitals[index], **vitals)

    def wait(self, seconds):
        for _ in range(seconds):
            self.clock += 1
            self._poll()
            started = 0
            while start := self.tracker.advance(at(self.clock))[1]:
                assert (started := started + 1) < 20, "one pulse follows another without end"
                self.hold(
                    Guest(
                        lease_id=start.lease_id, job_id="pulse", gpus=start.gpus, phase="running", pulse=True
                    )
                )
                self._poll()
                self.hold()
                self.tracker.pulse_ended(self.run(start), at(self.clock))
            self.pulses += self.tracker.schedule.take_finished()
        return self

    def run(self, start):
        lines = [Tried(uuid, None) for uuid in start.gpus]
        for uuid in start.gpus:
            run = Run(passes_ms=tuple(self.passes[int(uuid[4:])]))
            lines += [Began(uuid, Conditions(model=self.model)), Measured(uuid, (run,) * start.runs)]
        for source, target in ((a, b) for a in start.gpus for b in start.gpus if a != b and start.copies):
            lines.append(
                Copied(
                    Copy(
                        source=source,
                        target=target,
                        gb_per_second=self.speed(int(source[4:]), int(target[4:])),
                    )
                )
            )
        output = b"\n".join(map(encode, lines)).decode()
        return PulseEnded(lease_id=start.lease_id, reason="exited", detail="", exit_code=0, output=output)

    def gpu(self, index=0):
        return self.clocks[index].gpu(self.clock)

    @property
    def states(self):
        """A quarantine shows as its reason."""
        gpus = map(self.gpu, range(len(self.clocks)))
        return [it.health.quarantine.reason if it.health.quarantine else it.state for it in gpus]

    def _poll(self):
        for index, it in enumerate(self.clocks):
            if index in self.hung:
                continue
            it.observe(self.samples[index], self.clock)
            self.tracker.observe(index, self.vitals[index], at(self.clock), lost=False, detached=False)
            self.set(index, xids=())
