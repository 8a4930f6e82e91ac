// Real ranks on several hosts make a call, while a script changes and forges what crosses between
// them. Honest ranks supply the hashes that get a message past the checks. Whatever arrives, every
// call must end; if nothing was meddled with, it must end well.

#include <deque>
#include <list>
#include <map>

#include "fuzzing.hpp"
#include "pipes.hpp"
#include "runtime/collective_queue.hpp"
#include "runtime/p2p/p2p_queue.hpp"
#include "stand_ins.hpp"

namespace closeranks::internal {
namespace {

constexpr GroupId kGroup{7, 0};
constexpr int kMostRanks = 4;
constexpr std::chrono::seconds kTimeout{3};

/// By source and destination.
using Pipes = std::array<std::array<Pipe, kMostRanks>, kMostRanks>;

/// What the ranks do, unless the script makes one differ.
struct Plan {
  int collective;  ///< One beyond the barrier: each sends to the next rank.
  int root;
  std::size_t count;
};

constexpr int kSendRecv = static_cast<int>(Collective::barrier) + 1;

class Rank {
 public:
  Rank(const std::vector<int>& hosts, int rank, const Fd& memory, Pipes& pipes)
      : group_(connect(hosts, rank, pipes)),
        topology_(hosts, rank),
        segment_(Mapping(memory, 0), kGroup, topology_.local_rank(),
                 {topology_.host_ranks().size(), any_neighbour}),
        error_state_(group_, topology_, segment_, kTimeout),
        queue_(group_, topology_, segment_, error_state_, Isa::portable, Sizing::of_process(1)),
        p2p_(group_, topology_, segment_, error_state_, Sizing::of_process(1)) {}

  void start(const Plan& plan) {
    const int size = group_.size();
    if (plan.collective == kSendRecv) return start_transfers(plan.count);
    const auto collective = static_cast<Collective>(plan.collective);
    const Traits& traits = traits_of(collective);
    input_.assign(plan.count * (traits.input == Form::pieces ? size : 1), 1);
    output_.resize(plan.count * (traits.output == Form::pieces ? size : 1));
    Call call{collective, {}, {}, {}, traits.root_side == RootSide::neither ? 0 : plan.root};
    if (call.input_form(group_.rank) != Form::none) call.input = input_;
    if (call.output_form(group_.rank) != Form::none) call.output = output_;
    if (call.output_form(group_.rank) == Form::none) output_.clear();
    expected_ = traits.reduces ? size : 1;
    CollectiveRequest& request = call_.emplace(std::move(call));
    try {
      compute_signature(request.validated, group_.rank, size, Isa::portable);
    } catch (const std::invalid_argument& error) {
      reject(request.validated, error.what());
    }
    requests_.push_back(&request);
    queue_.submit(request);
  }

  bool advance() {
    error_state_.propagator()->catch_up();
    const bool advanced = queue_.advance();
    return p2p_.advance() || advanced;
  }

  void supervise(TimePoint now) {
    queue_.supervise(now, nullptr);
    // A program waits for its transfers in turn, and only the awaited one is timed.
    const auto awaited =
        std::ranges::find_if(transfers_, [](const Transfer& each) { return !each.done.load(); });
    p2p_.supervise(now, awaited == transfers_.end() ? nullptr : &*awaited);
  }

  bool done() const {
    return std::ranges::all_of(requests_, [](const Request* each) { return each->done.load(); });
  }
  bool succeeded() const {
    return std::ranges::none_of(requests_, [](const Request* each) { return bool(each->error); }) &&
           output_ == std::vector<std::uint8_t>(output_.size(), expected_);
  }

 private:
  Group connect(const std::vector<int>& hosts, int rank, Pipes& pipes) {
    current_network = &network_;
    Group group{kGroup, rank};
    group.machines = group.hosts = hosts;
    for (int other = 0; other < std::ssize(hosts); ++other) {
      const bool near = hosts[other] == hosts[rank];
      group.members.push_back(other);
      group.peers.push_back(near ? any_neighbour : nullptr);
      group.links.push_back(near ? nullptr : std::make_shared<Link>(services_, other));
      group.liveness.push_back(std::make_shared<PeerLiveness>(other));
      if (near) continue;
      group.links[other]->attach(
          std::make_unique<PipeStream>(pipes[other][rank], pipes[rank][other]));
    }
    return group;
  }

  void start_transfers(std::size_t count) {
    input_.assign(count, 1);
    output_.resize(count);
    p2p_.receive(transfers_.emplace_back(output_, any_source, 0));
    p2p_.send(transfers_.emplace_back(input_, (group_.rank + 1) % group_.size(), 0));
    for (Transfer& transfer : transfers_) {
      transfer.awaited = true;
      requests_.push_back(&transfer);
    }
  }

  Network network_;
  Mailbox mailbox_;
  LinkServices services_{Endpoint::get().doorbell(), mailbox_, network_.groups(), -1,
                         [](std::uint64_t /*process*/) {}};
  Group group_;
  Topology topology_;
  Segment segment_;
  ErrorState error_state_;
  CollectiveQueue queue_;
  P2pQueue p2p_;
  std::vector<std::uint8_t> input_;
  std::vector<std::uint8_t> output_;
  std::uint8_t expected_ = 1;
  std::optional<CollectiveRequest> call_;
  std::list<Transfer> transfers_;
  std::vector<Request*> requests_;
};

/// A frame that is well formed, so that what it carries gets parsed.
void forge_message(Script& script, Pipe& pipe) {
  const auto traffic_class = static_cast<TrafficClass>(script.below(3));
  Bytes body;
  if (traffic_class == TrafficClass::control && script.flip()) {
    body = FaultMessage{static_cast<FaultMessage::Kind>(script.below(4)),
                        static_cast<std::uint64_t>(script.below(4)),
                        {static_cast<Fault::Kind>(script.below(3)), {script.below(kMostRanks)}},
                        {script.below(kMostRanks)}}
               .encode();
  } else {
    append(body, script.take(script.get()));
  }
  using Kind = FrameHeader::Kind;
  pipe.forge_frame({traffic_class == TrafficClass::control ? Kind::control : Kind::message,
                    traffic_class, 0, kGroup},
                   body);
}

/// True if it changed anything.
bool meddle(Script& script, Pipe& pipe) {
  const int choice = script.below(16);
  if (choice == 1) forge_message(script, pipe);
  if (choice == 2) pipe.closed = true;
  if (choice < 3 || choice > 6 || pipe.waiting() == 0) return choice == 1 || choice == 2;
  for (int change = 3; change <= choice; ++change) {
    const std::size_t position = pipe.consumed + script.size() % pipe.waiting();
    pipe.bytes[position] ^= std::byte{script.get()};
  }
  return true;
}

Plan choose_plan(Script& script, int size) {
  return {script.below(kSendRecv + 1), script.below(size), script.size() / 4};
}

class Job {
 public:
  explicit Job(Script& script) : script_(script), hosts_(2 + script.below(kMostRanks - 1)) {
    Endpoint::get().start();
    const int size = static_cast<int>(hosts_.size());
    for (int& host : hosts_) host = script.below(kMostRanks);
    if (std::ranges::count(hosts_, hosts_[0]) == size) ++hosts_[0];
    std::map<int, Fd> memory;
    for (int rank = 0; rank < size; ++rank) {
      Fd& file = memory[hosts_[rank]];
      const std::size_t neighbours = std::ranges::count(hosts_, hosts_[rank]);
      if (!file) file = create_shared_memory("segment", Segment::bytes(neighbours));
      ranks_.emplace_back(hosts_, rank, file, pipes_);
    }
    const Plan plan = choose_plan(script, size);
    for (Rank& rank : ranks_) {
      const bool differs = script.below(16) == 1;
      honest_ &= !differs;
      rank.start(differs ? choose_plan(script, size + 1) : plan);
    }
  }

  void run() {
    const TimePoint start = Clock::now();
    for (TimePoint now = start; !std::ranges::all_of(ranks_, &Rank::done);) {
      if (advance()) continue;
      require(!honest_ && now < start + 4 * kTimeout);
      now += std::chrono::seconds(1);
      for (Rank& rank : ranks_) rank.supervise(now);
    }
    require(!honest_ || std::ranges::all_of(ranks_, &Rank::succeeded));
  }

 private:
  std::size_t traffic() const {
    std::size_t bytes = 0;
    for (const auto& from_one : pipes_) {
      for (const Pipe& pipe : from_one) bytes += pipe.bytes.size() + pipe.consumed;
    }
    return bytes;
  }

  bool advance() {
    const std::size_t before = traffic();
    bool advanced = false;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      for (auto& from_one : pipes_) {
        if (from_one[rank].waiting() != 0) honest_ &= !meddle(script_, from_one[rank]);
      }
      advanced |= ranks_[rank].advance();
    }
    return advanced || traffic() != before;
  }

  Script& script_;
  std::vector<int> hosts_;
  Pipes pipes_;
  std::deque<Rank> ranks_;
  bool honest_ = true;
};

}  // namespace

void fuzz_ranks(Script& script) { Job(script).run(); }

}  // namespace closeranks::internal
