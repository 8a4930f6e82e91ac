#include "scenario.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

namespace closeranks::internal::simulation {
namespace {

constexpr Time kMillisecond = 1'000'000;

class Playwright {
 public:
  Playwright(Random& random, int size) : random_(random), size_(size) {}

  Scenario write() {
    using enum Scenario::Theme;
    scenario_.theme = random_.among({chaos, chaos, chaos, chaos, chaos, coup, coup, deaths, deaths,
                                     deaths, lateness, partition, job_freeze, outages});
    if (random_.one_in(50)) scenario_.theme = death_in_pause;
    if ((size_ == 0 || size_ == 5) && random_.one_in(50)) {
      scenario_.theme = sleepers;
      size_ = 5;
    }
    if (size_ == 0) size_ = random_.one_in(50) ? random_.between(6, 9) : random_.among(kSizes);
    cast();
    switch (scenario_.theme) {
      case chaos:
        write_chaos();
        break;
      case coup:
        write_coup();
        break;
      case deaths:
        write_deaths();
        break;
      case lateness:
        write_lateness();
        break;
      case partition:
        write_partition();
        break;
      case job_freeze:
        write_job_freeze();
        break;
      case sleepers:
        write_sleepers();
        break;
      case outages:
        write_outages();
        break;
      case death_in_pause:
        write_death_in_pause();
        break;
    }
    return std::move(scenario_);
  }

 private:
  using Kind = Fault::Kind;
  static constexpr std::initializer_list<int> kSizes = {2, 3, 3, 3, 4, 4, 5};

  Time percent(int least, int most) {
    return random_.between(scenario_.limit * least / 100, scenario_.limit * most / 100);
  }

  void cast() {
    scenario_.limit = kMillisecond * random_.among({200, 1000, 10'000});
    const bool crowded = size_ > 16;
    scenario_.latency = crowded ? percent(1, 2) : percent(0, 5);
    scenario_.reaction = !crowded && random_.one_in(8) ? 0 : percent(2, 4);
    scenario_.confirmation = percent(0, 10);
    const bool same_limits = random_.one_in(2);
    // Faults of the network spare the processes of one host, so a partition needs a host for each.
    const bool alone =
        scenario_.theme == Scenario::Theme::partition || (!crowded && random_.one_in(2));
    const int hosts =
        scenario_.theme == Scenario::Theme::death_in_pause ? 1 : random_.between(2, 3);
    for (const int id : random_.permutation(size_)) {
      const int host = alone && hosts > 1 ? id : random_.below(hosts);
      scenario_.processes.push_back({id, host, same_limits ? scenario_.limit : percent(100, 200),
                                     percent(120, 250), percent(100, 100'000),
                                     random_.between<Time>(960, 1040)});
    }
    add_group(size_);
    if (scenario_.theme != Scenario::Theme::sleepers && random_.one_in(6)) {
      add_group(random_.between(1, size_));
    }
  }

  void add_group(int size) {
    std::vector<int> processes = random_.permutation(size_);
    processes.resize(size);
    const bool elastic = !random_.one_in(5);
    scenario_.groups.push_back({std::move(processes), elastic, elastic && random_.one_in(4),
                                std::vector(size_, Fate::either)});
  }

  /// Two sides, neither of them empty.
  std::pair<std::vector<int>, std::vector<int>> divide() {
    const std::vector<int> order = random_.permutation(size_);
    const auto middle = order.begin() + random_.between(1, size_ - 1);
    return {{order.begin(), middle}, {middle, order.end()}};
  }

  Fault& add(Kind kind, Time delay) {
    scenario_.faults.push_back({kind, delay, 0, {random_.below(size_)}});
    return scenario_.faults.back();
  }

  /// Most faults after the first strike while the ranks are dealing with an earlier one.
  Fault& add_at_random(Kind kind) {
    if (scenario_.faults.empty()) return add(kind, percent(0, 80));
    if (random_.one_in(4)) return add(kind, random_.one_in(2) ? 0 : percent(0, 150));
    Fault& fault = add(kind, percent(150, 250));
    using enum AgreementMessage::Kind;
    if (random_.one_in(4)) {
      fault.ambush = {std::nullopt, random_.below(8 * size_), true};
    } else {
      fault.ambush = {
          random_.among({status, poll, propose, propose, accept, decide, decide, suspect}),
          random_.among({0, 0, 1, 2}), !random_.one_in(4)};
    }
    return fault;
  }

  void add_lateness() { add_at_random(Kind::dawdle).span = percent(100, 400); }

  /// A trouble that begins once the first epoch is under way.
  void add_prelude() { add(Kind::dawdle, percent(60, 100)).span = percent(0, 300); }

  void expect_all_to_stay() {
    for (GroupPlan& group : scenario_.groups) group.fates.assign(size_, Fate::stays);
  }

  /// A call on slow channels takes longer, and one that cannot fit its timeout never finishes.
  void slow_down_channels() {
    scenario_.slow_channels = true;
    for (ProcessPlan& process : scenario_.processes) process.call_timeout += scenario_.limit / 2;
  }

  void write_chaos() {
    if (size_ <= 16 && random_.one_in(3)) slow_down_channels();
    scenario_.exclusions = random_.one_in(4);
    scenario_.exits = random_.one_in(2);
    if (random_.one_in(4)) scenario_.confirmation = percent(0, 200);
    if (GroupPlan& job = scenario_.groups[0]; job.elastic && random_.one_in(3)) {
      job.newcomer = job.processes.back();
      job.processes.pop_back();
      job.grow_call = random_.between(1, 4);
    }
    for (int count = random_.between(1, 5); count > 0; --count) {
      using enum Fault::Kind;
      Fault& fault = add_at_random(
          random_.among({crash, crash, crash, crash, freeze, freeze, hold, hold, hold_one_way,
                         hold_one_way, sever, reset, reject, reject, dawdle, abstain, close}));
      fault.span = percent(10, 300);
      fault.loses_messages = random_.one_in(3);
      fault.unconfirmed = random_.one_in(8);
      if (fault.kind == freeze && random_.one_in(3)) fault.victims = divide().first;
      if (fault.kind < hold_one_way || fault.kind > reject) continue;
      std::tie(fault.victims, fault.others) = divide();
      // Those on neither side still reach both.
      if (fault.kind == sever || random_.one_in(2)) fault.victims.resize(1);
      if (random_.one_in(2)) fault.others.resize(1);
      if (random_.one_in(3)) fault.span = kForever;
    }
  }

  /// Links break around a coordinator that is about to decide, so that it is deposed while its
  /// leases still run and its messages are on their way. Chaos seldom comes this close to a split.
  void write_coup() {
    using enum AgreementMessage::Kind;
    if (size_ <= 16) slow_down_channels();
    scenario_.confirmation = percent(0, 5);
    const int other = random_.below(size_);
    const Time start = percent(30, 80);
    add(random_.among({Kind::sever, Kind::sever, Kind::close}), start).others = {other};
    for (int count = random_.between(1, 3); count > 0; --count) {
      Fault& fault = add(random_.among({Kind::sever, Kind::hold_one_way, Kind::crash}), 0);
      fault.delay = 3 * scenario_.limit;
      fault.span = percent(10, 100);
      fault.others = {random_.below(size_)};
      fault.loses_messages = true;
      const AgreementMessage::Kind kind =
          fault.kind == Kind::crash ? decide : random_.among({suspect, propose, decide});
      fault.ambush = {kind, 0, true};
    }
  }

  void write_deaths() {
    scenario_.exits = true;
    for (int count = random_.between(1, std::min(size_ - 1, 6)); count > 0; --count) {
      Fault& fault = add_at_random(Kind::crash);
      if (random_.one_in(6)) fault.victims = divide().first;
      if (random_.one_in(8)) add_at_random(random_.among({Kind::abstain, Kind::close}));
    }
    expect_all_to_stay();
  }

  void write_lateness() {
    scenario_.exclusions = !random_.one_in(3);
    scenario_.exits = true;
    for (int count = random_.between(1, 2); count > 0; --count) add_lateness();
    if (random_.one_in(2)) add_at_random(Kind::crash);
    expect_all_to_stay();
  }

  void write_partition() {
    add_prelude();
    Fault& fault = add_at_random(random_.among({Kind::hold, Kind::hold, Kind::reject}));
    if (fault.ambush) fault.ambush->strikes_sender = false;
    fault.span = kForever;
    std::tie(fault.victims, fault.others) = divide();
    std::vector<bool> victim(size_);
    for (const int process : fault.victims) victim[process] = true;
    for (GroupPlan& group : scenario_.groups) {
      int lead = 0;
      for (const int process : group.processes) lead += victim[process] ? 1 : -1;
      const int senior = std::ranges::min(
          group.processes, {}, [this](int process) { return scenario_.processes[process].id; });
      const bool victims_win = lead == 0 ? victim[senior] : lead > 0;
      for (const int process : group.processes) {
        group.fates[process] = victim[process] == victims_win ? Fate::stays : Fate::evicted;
      }
    }
  }

  void write_job_freeze() {
    add_prelude();
    Fault& fault = add_at_random(Kind::freeze);
    if (fault.ambush) fault.ambush->strikes_sender = false;
    fault.span = random_.one_in(2) ? percent(10, 250) : percent(250, 5000);
    fault.victims = random_.permutation(size_);
    expect_all_to_stay();
  }

  /// Each fault ends within 80% of the limit, and must cost nothing but time.
  void write_outages() {
    using enum Fault::Kind;
    scenario_.latency = percent(0, 1) / 4;
    scenario_.reaction = percent(0, 1) / 4;
    Time delay = percent(10, 60);
    for (int count = random_.between(1, 2); count > 0; --count) {
      Fault& fault = add(random_.among({hold, hold_one_way, reset, reject, close_idle}), delay);
      fault.span = fault.kind == reset || fault.kind == close_idle ? 0 : percent(50, 80);
      std::tie(fault.victims, fault.others) = divide();
      delay = fault.span + percent(25, 50);
    }
    add(dawdle, delay + scenario_.limit / 2);
    expect_all_to_stay();
  }

  void write_death_in_pause() {
    const Time span = percent(250, 1000);
    add(Kind::freeze, percent(60, 100)).span = span;
    scenario_.faults.back().victims = random_.permutation(size_);
    add(Kind::crash, random_.below(span)).victims = divide().first;
    expect_all_to_stay();
  }

  /// Two of five freeze. The others go on, and then two or all three of them die without a word.
  /// The sleepers wake to be most of the living, and must not take that for a quorum.
  void write_sleepers() {
    const std::vector<int> order = random_.permutation(size_);
    const std::vector<int> sleepers = {order[0], order[1]};
    scenario_.faults = {
        {Kind::freeze, percent(60, 100), 8 * scenario_.limit, sleepers},
        {Kind::crash, 7 * scenario_.limit, 0, {order[2], order[3]}, {}, {}, random_.one_in(2)},
    };
    if (random_.one_in(2)) {
      scenario_.faults.back().victims.push_back(order[4]);
    } else if (!random_.one_in(3)) {
      scenario_.faults.push_back({Kind::hold, 0, kForever, sleepers, {order[4]}});
    }
    expect_all_to_stay();
    for (const int sleeper : sleepers) scenario_.groups[0].fates[sleeper] = Fate::evicted;
  }

  Random& random_;
  int size_;
  Scenario scenario_{};
};

}  // namespace

Scenario draw_scenario(Random& random, int size) { return Playwright(random, size).write(); }

const char* name_of(Scenario::Theme theme) {
  constexpr std::array kNames = {"chaos",    "coup",      "deaths",
                                 "lateness", "partition", "job freeze",
                                 "sleepers", "outages",   "death in a pause"};
  return kNames.at(static_cast<std::size_t>(theme));
}

const char* name_of(Fault::Kind kind) {
  constexpr std::array kNames = {"crash",  "freeze",  "one-way hold", "hold",
                                 "sever",  "reset",   "reject",       "idle close",
                                 "dawdle", "abstain", "close"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace closeranks::internal::simulation
