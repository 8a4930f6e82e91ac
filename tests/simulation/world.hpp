#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "membership/membership_protocol.hpp"
#include "network.hpp"
#include "rank.hpp"
#include "stage.hpp"

namespace closeranks::internal::simulation {

/// One run: it steps the processes in the order of their alarms, and inflicts the faults.
class World {
 public:
  /// With `size` 0 the seed picks the number of processes.
  World(std::uint64_t seed, int size, Tally& tally, bool tracing);

  /// Goes on until all have recovered from the last fault. Throws Violation.
  void run();

 private:
  struct Process {
    Process(Stage& stage, Network& network, int index)
        : plan(stage.scenario.processes[index]),
          protocol(Clock::duration(plan.heartbeat_limit)),
          transport(stage, network, index) {}

    TimePoint clock(Time time) const;
    /// When its clock will first show `reading` or more.
    Time time_of(TimePoint reading) const;

    const ProcessPlan& plan;
    MembershipProtocol protocol;
    GroupTable table{protocol};
    Transport transport;
    std::vector<Rank> ranks;
    bool dead = false;
    Time frozen_until = 0;
  };

  void step(int index);
  void take(Process& process, const Mailbox::Item& item, TimePoint clock);
  void spread_news(int index, const MembershipProtocol::Progress& progress);
  /// Returns a bit for each AgreementMessage::Kind in the mail.
  unsigned inspect(int sender, const std::vector<MembershipProtocol::Outgoing>& outgoing);
  void trace(int sender, ProcessId receiver, const ControlMessage& message) const;
  bool springs_ambush(unsigned kinds_sent);

  void inflict_next_fault();
  void inflict(const Fault& fault, int victim);
  void disturb_link(const Fault& fault, int victim, int other);
  void kill(int index, bool loses_messages, bool confirmed);
  void disturb_until(Time time);

  bool cut_for_good(int one, int other) const;
  bool settled(const Group& group) const;

  Stage stage_;
  Network network_;
  std::deque<Group> groups_;
  std::deque<Process> processes_;
  std::size_t next_fault_ = 0;
  Time last_fault_at_ = 0;
  Time calm_from_ = 0;
};

}  // namespace closeranks::internal::simulation
