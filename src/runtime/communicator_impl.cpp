#include "runtime/communicator_impl.hpp"

#include <thread>

#include "base/memory_reserve.hpp"
#include "base/row_memory.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/check/validate.hpp"
#include "collectives/coalescing.hpp"
#include "lifecycle/status/status_server.hpp"
#include "runtime/comm_tree.hpp"
#include "runtime/progress_thread.hpp"

namespace closeranks::internal {

namespace {

constexpr std::chrono::seconds kTimeToEndWhileUnwinding{1};

std::atomic<std::uint64_t> engines_made{0};

std::vector<std::shared_ptr<Peer>> neighbours_of(const Roster& roster) {
  std::vector<std::shared_ptr<Peer>> peers = roster.peers;
  std::erase(peers, nullptr);
  return peers;
}

}  // namespace

std::string describe_current_failure(const char* during) {
  try {
    throw;
  } catch (const Error& error) {
    return concat("failed in ", during, ": ", error.what());
  } catch (const std::bad_alloc& error) {
    return concat("failed in ", during, ": ", describe(error));
  } catch (...) {
    return "was interrupted";
  }
}

const Sizing& Engine::sizing_for(const Roster& roster) {
  return Sizing::of_process(
      static_cast<int>(std::ranges::count(roster.machines, roster.machines[roster.rank])));
}

std::shared_ptr<Engine> Engine::make(Roster roster, Mapping segment, Seconds timeout, Isa isa) {
  // A forked child must not so much as lock what the parent's threads may have held.
  std::shared_ptr<Engine> engine(new Engine(std::move(roster), std::move(segment), timeout, isa),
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

Engine::Engine(Roster roster, Mapping segment, Seconds timeout, Isa isa)
    : serial_number_(++engines_made),
      roster_(std::move(roster)),
      topology_(roster_.hosts, rank()),
      machines_(roster_.machines, rank()),
      isa_(isa),
      segment_(std::move(segment), roster_.id, topology_.own_place(), neighbours_of(roster_)),
      health_(roster_, topology_, segment_, timeout),
      collectives_(roster_, topology_, segment_, health_, isa),
      post_(roster_, topology_, segment_, health_),
      tables_(*this) {
  const Sizing& sizing = sizing_for(roster_);
  collectives_.mover().tune(sizing.stream_from, sizing.threads);
}

Engine::~Engine() {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  leave();
  if (Liaison* liaison = health_.liaison()) liaison->retire();
}

void Engine::leave() {
  const std::lock_guard lock(leaving_);
  if (!services_) return;
  segment_.notices.post_leaving();
  trace_membership(TraceEvent::Kind::left);
  if (Liaison* liaison = health_.liaison()) {
    liaison->tend();
    liaison->discard_data();
  }
  health_.seat().close();
  roster_.family->disown(*this);
  StatusDesk::get().withdraw(*this);
  collectives_.free_memory();
  release_spare_rows();
  segment_.detach();
  services_.reset();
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

std::unique_lock<std::mutex> Engine::claim_succession() {
  std::unique_lock claim(succession_, std::try_to_lock);
  if (!claim) throw Error("another call is replacing this communicator");
  require_open();
  return claim;
}

std::shared_ptr<Engine> Engine::failed_successor() {
  const std::lock_guard lock(leaving_);
  return failed_successor_;
}

void Engine::keep_failed_successor(std::shared_ptr<Engine> successor) {
  const std::lock_guard lock(leaving_);
  failed_successor_ = std::move(successor);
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
    abort_for_current_exception();
    throw;
  }
}

// A request may live on the stack that is unwinding, so this must not fail.
void Engine::abort_for_current_exception() {
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  abort(describe_current_failure("a call"));
}

// An exception that unwinds past the last Work is about to free the call's arrays too.
Work Engine::work_for(const std::shared_ptr<Request>& request) {
  Work work;
  work.engine_ = shared_from_this();
  work.request_ = {request.get(), [engine = work.engine_, request,
                                   before = std::uncaught_exceptions()](Request* /*same*/) {
                     if (std::uncaught_exceptions() > before) engine->abandon(*request);
                   }};
  return work;
}

// The wait is not interrupted, so it does not drive; the progress thread does.
void Engine::abandon(Request& request) noexcept {
  if (inherited()) return;
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
  for (const Deadline deadline(kTimeToEndWhileUnwinding); !request.done.load();) {
    if (deadline.passed()) return abort("left a pending call with an exception");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

bool Engine::wait(Request& request, Deadline give_up) {
  const ReserveScope reserve;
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
  const auto start_or_abort = [&](Kind& request) {
    try {
      start(request);
      if (mode == Mode::async) hand_over(*request.activity);
    } catch (...) {
      if (request.activity != nullptr) abort_for_current_exception();
      request.keep_alive.reset();
      throw;
    }
  };
  if (mode == Mode::blocking) {
    Kind request(std::forward<Arguments>(arguments)...);
    start_or_abort(request);
    wait(request);
    Work work;
    work.source_ = request.source;
    return work;
  }
  const auto request = std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
  request->keep_alive = request;
  request->entry.background = true;
  start_or_abort(*request);
  return work_for(request);
}

void Engine::sign_or_reject(SignedCall& signed_call, Mode mode,
                            std::unique_lock<std::mutex>* turn) {
  try {
    // The barriers of init and split are part of a call that has begun.
    if (signed_call.call.collective != Collective::init && !closed()) require_reserve();
    signed_call.blocking = mode == Mode::blocking;
    sign(signed_call, rank(), size(), isa_);
  } catch (const std::exception& error) {
    if (turn != nullptr && *turn) turn->unlock();  // The rejection takes the same lock.
    run_rejected(signed_call.call.collective, describe(error), mode);
    throw;
  }
}

Work Engine::run_batch(std::vector<Call> calls, Mode mode, Results results) {
  require_own_process();
  const ReserveScope reserve;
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
  if (requests.empty()) return {};
  for (const auto& request : requests) request->keep_alive = request;
  try {
    collectives_.submit(*requests.front());
    if (mode == Mode::async) collectives_.linger(*requests.front());
    if (mode == Mode::async) hand_over(collectives_);
  } catch (...) {
    abort_for_current_exception();
    throw;
  }
  if (mode == Mode::async) return work_for(requests.back());
  wait(*requests.back());
  return {};
}

Work Engine::run_plain(const PlainCall& call, Mode mode) {
  require_own_process();
  std::unique_lock<std::mutex> turn;
  if (mode == Mode::blocking && collectives_.try_shortcut(call, turn)) return {};
  const ReserveScope reserve;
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
  const ReserveScope reserve;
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
  const ReserveScope reserve;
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
  const ReserveScope reserve;
  if (mode == Mode::async && !closed()) require_reserve();
  validate_array(input, "input");
  validate_rank(destination, size(), "the destination");
  const auto start = [&](Transfer& transfer) { post_.send(transfer); };
  return launch<Transfer>(mode, start, std::move(input), destination, tag);
}

Work Engine::recv(Array output, int source, std::int64_t tag, Mode mode) {
  const ReserveScope reserve;
  if (mode == Mode::async && !closed()) require_reserve();
  validate_array(output, "output");
  validate_writable(output);
  if (source != any_source) validate_rank(source, size(), "the source");
  const auto start = [&](Transfer& transfer) { post_.receive(transfer); };
  return launch<Transfer>(mode, start, std::move(output), source, tag);
}

void Engine::mark_awaited(const Work& work) {
  work.engine_->require_own_process();
  const ReserveScope reserve;
  work.request_->activity->time_in_background(*work.request_);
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
  const ReserveScope reserve(ReserveScope::WhenEmpty::wait);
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
  if (health_.broken() && health_.liaison() != nullptr && !closed()) health_.liaison()->see_off();
}

void Engine::close(bool failing) {
  if (inherited() || closed()) return;
  const ReserveScope reserve;
  if (const auto successor = failed_successor()) successor->close(failing);
  if (failing && !(collectives_.idle() && post_.idle())) abort("left with an exception");
  tables_.close(failing);
  collectives_.close();
  attend(post_, [&] {
    post_.close();
    return true;
  });
  for (Activity* activity : activities()) {
    attend(*activity, [&] { return activity->drive_until_idle(); });
  }
  leave();
  Services::await_stop();
}

}  // namespace closeranks::internal
