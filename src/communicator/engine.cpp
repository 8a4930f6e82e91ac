#include "communicator/engine.hpp"

#include "base/row_memory.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/coalescing.hpp"
#include "collectives/validate.hpp"
#include "communicator/diagnostics/status_desk.hpp"
#include "communicator/family.hpp"
#include "communicator/progress_thread.hpp"

namespace closeranks::internal {

namespace {

std::vector<std::shared_ptr<Peer>> neighbours_of(const Roster& roster) {
  std::vector<std::shared_ptr<Peer>> peers = roster.peers;
  std::erase(peers, nullptr);
  return peers;
}

}  // namespace

const Sizing& Engine::sizing_for(const Roster& roster) {
  return Sizing::of_process(
      static_cast<int>(std::ranges::count(roster.machines, roster.machines[roster.rank])));
}

std::shared_ptr<Engine> Engine::make(Roster roster, const Fd& segment, Seconds timeout, Isa isa) {
  // A forked child must not so much as lock what the parent's threads may have held.
  std::shared_ptr<Engine> engine(new Engine(std::move(roster), segment, timeout, isa),
                                 [](Engine* dying) {
                                   if (!dying->inherited()) delete dying;
                                 });
  if (Liaison* liaison = engine->health_.liaison())
    Network::get().adopt(engine->roster_.id, std::shared_ptr<Tended>(engine, liaison));
  Envoy::Client* client = engine.get();
  Envoy::get().open(engine->roster_, std::shared_ptr<Envoy::Client>(engine, client));
  engine->roster_.family->adopt(engine);
  StatusDesk::get().enrol(engine);
  engine->trace_membership(TraceEvent::Kind::joined);
  return engine;
}

Engine::Engine(Roster roster, const Fd& segment, Seconds timeout, Isa isa)
    : roster_(std::move(roster)),
      topology_(roster_.hosts, rank()),
      machines_(roster_.machines, rank()),
      isa_(isa),
      segment_(segment, roster_.id, topology_.own_place(), neighbours_of(roster_)),
      health_(roster_, topology_, segment_, timeout),
      collectives_(roster_, topology_, segment_, health_, isa),
      post_(roster_, topology_, segment_, health_),
      tables_(*this) {
  const Sizing& sizing = sizing_for(roster_);
  collectives_.mover().tune(sizing.stream_from, sizing.threads);
}

Engine::~Engine() {
  leave();
  if (Liaison* liaison = health_.liaison()) liaison->retire();
}

void Engine::leave() {
  if (!closed()) {
    segment_.notices.post_leaving();
    trace_membership(TraceEvent::Kind::left);
  }
  if (Liaison* liaison = health_.liaison()) liaison->tend();
  health_.seat().close();
  release_spare_rows();
}

void Engine::trace_membership(TraceEvent::Kind change) const {
  TraceFeed* feed = TraceFeed::get();
  if (feed == nullptr) return;
  feed->write({change, 0, roster_.id, {.peer = rank()}}, std::as_bytes(std::span(roster_.members)));
}

Stats Engine::stats() {
  Stats stats;
  for (const Activity* activity : activities()) activity->log().add_to(stats);
  return stats;
}

void Engine::take_news(const Proceedings& proceedings) {
  health_.seat().take_news(proceedings);
  if (health_.broken() || !(proceedings.convened || proceedings.evicted)) return;
  Fault cause{Fault::Kind::other, {}, "the other ranks have given up this epoch"};
  try {
    cause = decode_fault(std::as_bytes(std::span(proceedings.cause)));
  } catch (const Error&) {
    // The members round gives no cause.
  }
  health_.report(cause);
}

void Engine::take_interruption(const Fault& fault) {
  health_.report(fault);
  interrupted_ = true;
  Endpoint::get().doorbell().ring(kAllSleepers, roster_.id);
}

void Engine::claim_succession() {
  if (succeeded_.exchange(true)) throw Error("another call is replacing this communicator");
}

void Engine::require_open() const {
  require_own_process();
  if (closed()) throw Error("the communicator is closed");
}

TableGroups& Engine::tables() {
  require_open();
  return tables_;
}

void Engine::require_own_process() const {
  if (inherited()) {
    throw Error("this communicator belongs to the parent process; a forked child cannot use it");
  }
}

Health& Engine::health() {
  require_own_process();
  return health_;
}

void Engine::hand_over(Activity& activity) {
  if (!activity.idle()) ProgressThread::adopt({shared_from_this(), &activity});
}

template <class Drive>
bool Engine::attend(Activity& activity, Drive&& drive) {
  try {
    const bool done = drive();
    hand_over(activity);
    return done;
  } catch (...) {
    abort("was interrupted");
    throw;
  }
}

bool Engine::wait(Request& request, Deadline give_up) {
  if (!request.done.load(std::memory_order_acquire)) {
    require_own_process();
    // A wait with its own limit must break nothing, so it does not start the communicator's clock.
    if (!give_up) request.awaited.store(true, std::memory_order_relaxed);
    Activity& activity = *request.activity;
    if (!attend(activity, [&] { return activity.drive_until_done(request, give_up); }))
      return false;
  }
  if (!request.error) return true;
  if (!inherited()) see_off_fault();
  std::rethrow_exception(request.error);
}

template <class Kind, class Start, class... Arguments>
Work Engine::launch(Mode mode, Start&& start, Arguments&&... arguments) {
  require_own_process();
  Work work;
  if (mode == Mode::blocking) {
    Kind request(std::forward<Arguments>(arguments)...);
    start(request);
    wait(request);
    work.source_ = request.source;
    return work;
  }
  const auto request = std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
  request->keep_alive = request;
  request->entry.background = true;
  try {
    start(*request);
  } catch (...) {
    request->keep_alive.reset();
    throw;
  }
  hand_over(*request->activity);
  work.engine_ = shared_from_this();
  work.request_ = request;
  return work;
}

void Engine::sign_or_reject(SignedCall& signed_call, Mode mode,
                            std::unique_lock<std::mutex>* turn) {
  try {
    signed_call.blocking = mode == Mode::blocking;
    sign(signed_call, rank(), size(), isa_);
  } catch (const std::invalid_argument& error) {
    if (turn != nullptr && *turn) turn->unlock();  // The rejection takes the same lock.
    run_rejected(signed_call.call.collective, error.what(), mode);
    throw;
  }
}

Work Engine::run_batch(std::vector<Call> calls, Mode mode, Results results) {
  require_own_process();
  std::vector<SignedCall> members;
  members.reserve(calls.size());
  for (Call& call : calls) {
    members.push_back({std::move(call)});
    sign_or_reject(members.back(), mode);
  }
  std::vector<std::shared_ptr<CollectiveRequest>> requests;
  for (SignedCall& each : coalesce(std::move(members), results, rank(), size(), isa_)) {
    CollectiveRequest& request =
        *requests.emplace_back(std::make_shared<CollectiveRequest>(Call{}));
    request.signed_call = std::move(each);
    request.entry.background = mode == Mode::async;
    if (const auto timeout = request.signed_call.call.timeout)
      request.deadline = Deadline(*timeout);
    if (requests.size() == 1) continue;
    request.continues_batch = true;
    requests[requests.size() - 2]->next = &request;
  }
  Work work;
  if (requests.empty()) return work;
  for (const auto& request : requests) request->keep_alive = request;
  collectives_.submit(*requests.front());
  if (mode == Mode::async) collectives_.linger(*requests.front());
  work.engine_ = shared_from_this();
  work.request_ = requests.back();
  mode == Mode::blocking ? work.wait() : hand_over(collectives_);
  return work;
}

Work Engine::run_plain(const PlainCall& call, Mode mode) {
  require_own_process();
  std::unique_lock<std::mutex> turn;
  if (mode == Mode::blocking && collectives_.try_shortcut(call, turn)) return {};
  return run({call.collective, call.input, call.output, call.reduction, call.root}, mode,
             std::move(turn));
}

Work Engine::run(Call&& call, Mode mode) {
  if (call.runs_after_check() || call.timeout || !call.context.empty() || !is_plain(call.input) ||
      !is_plain(call.output)) {
    return run(std::move(call), mode, {});
  }
  return run_plain(
      {call.collective, call.input.whole(), call.output.whole(), call.reduction, call.root}, mode);
}

Work Engine::run(Call&& call, Mode mode, std::unique_lock<std::mutex> turn) {
  const auto start = [&](CollectiveRequest& request) {
    const Call& own = request.signed_call.call;
    sign_or_reject(request.signed_call, mode, &turn);
    if (own.timeout) request.deadline = Deadline(*own.timeout);
    collectives_.submit(request, std::move(turn));
    if (mode == Mode::async) collectives_.linger(request);
  };
  return launch<CollectiveRequest>(mode, start, std::move(call));
}

void Engine::run_rejected(Collective collective, const std::string& reason, Mode mode) {
  const auto start = [&](CollectiveRequest& request) {
    reject(request.signed_call, reason);
    collectives_.submit(request);
  };
  try {
    launch<CollectiveRequest>(mode, start, Call{collective});
  } catch (const Error&) {
    // The bad argument is the better thing to report. A fault shows again in the next call.
  }
}

Work Engine::send(Array input, int destination, std::int64_t tag, Mode mode) {
  validate_array(input, "input");
  validate_rank(destination, size(), "the destination");
  const auto start = [&](Transfer& transfer) { post_.send(transfer); };
  return launch<Transfer>(mode, start, std::move(input), destination, tag);
}

Work Engine::recv(Array output, int source, std::int64_t tag, Mode mode) {
  validate_array(output, "output");
  validate_writable(output);
  if (source != any_source) validate_rank(source, size(), "the source");
  const auto start = [&](Transfer& transfer) { post_.receive(transfer); };
  return launch<Transfer>(mode, start, std::move(output), source, tag);
}

void Engine::mark_awaited(const Work& work) {
  work.engine_->require_own_process();
  work.request_->awaited.store(true, std::memory_order_relaxed);
}

Timeout Engine::still_waiting(const Work& work, Seconds waited) {
  const Health& health = work.engine_->health_;
  const std::vector<int> ranks = work.request_->activity->awaited_ranks(*work.request_);
  return Timeout(concat("the call is still going after ", waited.count(), " s",
                        ranks.empty() ? "" : ", waiting for " + health.name(ranks)),
                 health.ids_of(ranks));
}

void Engine::abort(const std::string& what) {
  if (inherited()) return;
  health_.report_own(what);
  fail_all();
}

void Engine::fail_all() {
  collectives_.fail_all();
  post_.fail_all();
  see_off_fault();
}

// The caller may exit on the error, and remote ranks would then blame it.
void Engine::see_off_fault() {
  if (health_.broken() && health_.liaison() != nullptr) health_.liaison()->see_off();
}

void Engine::close(bool failing) {
  if (inherited() || closed()) return;
  if (failing && !(collectives_.idle() && post_.idle())) abort("left with an exception");
  tables_.close(failing);
  collectives_.close();
  post_.close();
  for (Activity* activity : activities()) {
    attend(*activity, [&] { return activity->drive_until_idle(); });
  }
  leave();
  segment_.detach();
}

}  // namespace closeranks::internal
