"""Answers the storage service. The scheduler says which lease may save, and keeps the record of each snapshot."""

import heapq
from collections.abc import Awaitable, Callable

from sublet.bus.connection import Bus
from sublet.contracts import storage, subjects
from sublet.contracts.rpc import Failure
from sublet.daemon.rpc import Envelope, Router
from sublet.host.event_loop import now
from sublet_scheduler.jobs import snapshots
from sublet_scheduler.state import State

_PAGE_MANIFESTS = 4000
_OVER = Failure("forbidden", "its attempt is over")
_OTHER_TERM = Failure("unavailable", "another scheduler leads now")


class StorageRequests:
    def __init__(self, state: State, supervisor_id: str, committed: Callable[[], Awaitable[None]]) -> None:
        self._state = state
        self._supervisor_id = supervisor_id
        routes = [
            storage.GetLeader.route(self._leader),
            storage.GetLeaseUser.route(self._user),
            storage.SetPlaces.route(self._set_places, commit=True),
            storage.SetSave.route(self._set_save, commit=True),
            # Without the commit, a crash could bring back a record that names a deleted blob.
            storage.ListManifests.route(self._manifests, commit=True),
        ]
        self.router = Router("the scheduler", routes, committed=committed, survives_errors=True)

    async def serve(self, bus: Bus) -> None:
        await self.router.serve_bus(bus, admins=subjects.STORAGE_SCHEDULER, announce=subjects.STORAGE_LEADER)

    def _leader(self, _: Envelope, request: storage.GetLeader) -> storage.Leader:
        jobs, by_user = self._state.jobs, self._state.table.files.by_user
        found = (jobs[job_id].snapshot for ids in by_user.values() for job_id in ids)
        store_id = next((it.store_id for it in found if it), None)
        return storage.Leader(self._supervisor_id, self._state.epoch, store_id)

    def _user(self, _: Envelope, request: storage.GetLeaseUser) -> storage.LeaseUser | Failure:
        job = self._state.job_on(request.node, request.lease_id)
        return storage.LeaseUser(job.user) if job else _OVER

    def _set_places(self, _: Envelope, asked: storage.SetPlaces) -> storage.Done | Failure:
        if not (job := self._state.job_on(asked.node, asked.request.lease_id)):
            return _OVER
        for place in asked.request.places:
            if other := self._state.table.files.keeper_of(place, other_than=job.id):
                who = f"job {other}" if self._state.jobs[other].user == job.user else "another user's job"
                wait = f", or add --after {other}" if self._state.jobs[other].user == job.user else ""
                advice = (
                    "give each task a folder of its own, like --keep out/{}"
                    if job.array_id
                    else f"keep another folder{wait}"
                )
                return Failure(
                    "bad_request", f"{who} keeps {place.partition(':')[2][:200]} until it ends; {advice}"
                )
        taken = job.files.places if job.files else ()
        places = tuple(dict.fromkeys((*taken, *asked.request.places)))
        self._state.put(snapshots.changed(job, places=places), now())
        return storage.Done()

    def _set_save(self, _: Envelope, asked: storage.SetSave) -> storage.Done | Failure:
        if asked.epoch != self._state.epoch:
            return _OTHER_TERM
        lease_id, moment = asked.request.lease_id, now()
        if not (job := self._state.job_on(asked.node, lease_id)):
            return _OVER
        self._state.put(
            snapshots.with_save(job, lease_id, asked.request.save, asked.store_id, moment.wall), moment
        )
        return storage.Done()

    def _manifests(self, _: Envelope, request: storage.ListManifests) -> storage.WantedManifests | Failure:
        if request.epoch != self._state.epoch:
            return _OTHER_TERM
        state, after = self._state, request.cursor or (-1, -1)
        jobs = ((order, it) for it, order in state.table.files.by_user[request.user].items() if order > after)
        found: list[str] = []
        cursor = None
        for order, job_id in heapq.nsmallest(_PAGE_MANIFESTS, jobs):
            found += snapshots.manifests_of(state.jobs[job_id])
            cursor = order
            if len(found) >= _PAGE_MANIFESTS:
                break
        else:
            cursor = cursor if len(state.table.files.by_user[request.user]) > _PAGE_MANIFESTS else None
        leases = tuple(
            it for it in request.leases if any(it in node.open_leases for node in state.nodes.values())
        )
        return storage.WantedManifests(tuple(dict.fromkeys(found)), leases, cursor)
