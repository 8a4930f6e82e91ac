#include "base/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "base/accelerator_choice.hpp"
#include "base/log.hpp"
#include "base/parse_seconds.hpp"
#include "base/setting_names.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

constexpr const char* kIsa = "CLOSERANKS_ISA";
constexpr const char* kJob = "CLOSERANKS_JOB";
constexpr const char* kReplaceGloo = "CLOSERANKS_REPLACE_GLOO";
constexpr const char* kTransport = "CLOSERANKS_TRANSPORT";
constexpr const char* kInterface = "CLOSERANKS_INTERFACE";
constexpr const char* kPorts = "CLOSERANKS_PORTS";
constexpr const char* kStore = "CLOSERANKS_STORE";
constexpr const char* kElastic = "CLOSERANKS_ELASTIC";
constexpr const char* kEncrypt = "CLOSERANKS_ENCRYPT";
constexpr const char* kHeartbeat = "CLOSERANKS_HEARTBEAT";
constexpr const char* kJoin = "CLOSERANKS_JOIN";
constexpr const char* kLog = "CLOSERANKS_LOG";
constexpr const char* kThreads = "CLOSERANKS_THREADS";
constexpr auto kKnownNames = std::to_array<std::string_view>(
    {kAcceleratorSetting, kElastic, kEncrypt, kHeartbeat, kInterface, kIsa, kJob, kJoin, kLog,
     kPorts, kReplaceGloo, kStore, kThreads, kTransport});

constexpr std::array kIsaNames{"portable", "avx2", "avx512", "neon"};
constexpr std::array kAcceleratorNames{"tpu", "ascend", "nvidia", "amd", "auto", "none"};
constexpr std::array kTransportNames{"auto", "shm+tcp", "shm+ucx", "tcp", "ucx"};
constexpr std::array kThreadCounts{"auto", "1", "2", "3", "4", "5", "6", "7", "8"};
// The last two are NCCL_DEBUG's words for the first and the third.
constexpr std::array kLogLevelNames{"warning", "info", "debug", "warn", "trace"};
constexpr std::array kLogLevels{LogLevel::warning, LogLevel::info, LogLevel::debug,
                                LogLevel::warning, LogLevel::debug};
constexpr std::array kSwitchNames{"0", "1", "false", "true", "no", "yes", "off", "on"};

std::atomic<bool> gloo_replaced{false};

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter & 0xff));
  return text;
}

/// For values in which neither case nor spaces mean anything.
std::string folded(std::string text) {
  std::erase_if(text, [](char letter) { return std::isspace(letter & 0xff) != 0; });
  return lower_case(std::move(text));
}

template <class Choices>
std::optional<std::size_t> parse_choice(const char* name, const std::optional<std::string>& value,
                                        const Choices& choices) {
  if (!value) return std::nullopt;
  const auto found = std::find(choices.begin(), choices.end(), folded(*value));
  if (found == choices.end()) {
    throw std::invalid_argument(concat(name, " is '", *value, "'; choose from ", join(choices)));
  }
  return found - choices.begin();
}

template <class Choices>
std::optional<std::size_t> read_choice(const char* name, const Choices& choices) {
  return parse_choice(name, environment_value(name), choices);
}

bool read_switch(const char* name) { return parse_switch(name, environment_value(name)); }

std::optional<std::chrono::duration<double>> read_heartbeat_limit() {
  constexpr double kShortest = 0.2;
  constexpr double kLongest = 86400;
  const auto text = environment_value(kHeartbeat);
  if (!text) return std::nullopt;
  const double seconds = parse_seconds(*text).value_or(0);
  if (seconds >= kShortest && seconds <= kLongest) return std::chrono::duration<double>(seconds);
  throw std::invalid_argument(concat(kHeartbeat, " is '", *text,
                                     "'; give a number of seconds from ", kShortest, " to ",
                                     kLongest, ", or a time such as 10s, 500ms or 2min"));
}

std::optional<std::uint16_t> parse_port_number(const std::string& text) {
  const std::string digits = trimmed(text);
  const char* end = digits.data() + digits.size();
  std::uint16_t port = 0;
  const auto [stop, error] = std::from_chars(digits.data(), end, port);
  return error == std::errc() && stop == end && port != 0 ? std::optional(port) : std::nullopt;
}

/// Ports and ranges, between commas. A range may have a colon, as iptables writes it.
std::vector<std::uint16_t> read_ports() {
  const auto text = environment_value(kPorts);
  if (!text) return {};
  std::vector<std::pair<int, int>> ranges;
  for (std::size_t start = 0, stop = 0; stop != text->npos; start = stop + 1) {
    stop = text->find(',', start);
    const std::string item = text->substr(start, stop - start);
    const auto dash = item.find_first_of("-:");
    const auto first = parse_port_number(item.substr(0, dash));
    const auto last = dash == item.npos ? first : parse_port_number(item.substr(dash + 1));
    if (!first || !last || *first > *last) {
      throw std::invalid_argument(concat(kPorts, " is '", *text,
                                         "'; give ports from 1 to 65535, such as 20000-20100 or "
                                         "20000-20007,21000"));
    }
    ranges.emplace_back(*first, *last);
  }
  std::ranges::sort(ranges);
  std::vector<std::uint16_t> ports;
  for (const auto& [first, last] : ranges) {
    for (int port = ports.empty() ? first : std::max(first, ports.back() + 1); port <= last;
         ++port) {
      ports.push_back(static_cast<std::uint16_t>(port));
    }
  }
  return ports;
}

InterfaceChoice read_interface(bool in_place_of_gloo) {
  constexpr const char* kGloos = "GLOO_SOCKET_IFNAME";
  const char* variable = in_place_of_gloo && !environment_value(kInterface) ? kGloos : kInterface;
  return {environment_value(variable).value_or(""), variable};
}

/// Only a URL's scheme has no case.
std::string read_store() {
  const std::string url = environment_value(kStore).value_or("");
  const auto scheme = url.find("://");
  return scheme == url.npos ? url : lower_case(url.substr(0, scheme)) + url.substr(scheme);
}

void warn_about_unknown_names() {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    std::string_view name(*entry);
    name = name.substr(0, name.find('='));
    if (!lower_case(std::string(name)).starts_with("closeranks_")) continue;
    if (std::find(kKnownNames.begin(), kKnownNames.end(), name) != kKnownNames.end()) continue;
    log_line(LogLevel::warning, "ignoring the unknown setting ", name, "; the settings are ",
             join(kKnownNames));
  }
}

}  // namespace

const char* name_of(Isa isa) { return kIsaNames.at(static_cast<std::size_t>(isa)); }

const char* name_of(AcceleratorKind kind) {
  return kAcceleratorNames.at(static_cast<std::size_t>(kind));
}

AcceleratorChoice parse_accelerator_choice(const std::optional<std::string>& value) {
  const auto index = parse_choice(kAcceleratorSetting, value, kAcceleratorNames);
  const std::string_view name = index ? kAcceleratorNames.at(*index) : "auto";
  if (name == "auto" || name == "none") return {.none = name == "none"};
  return {.forced = static_cast<AcceleratorKind>(*index)};
}

std::vector<std::string> setting_names() { return {kKnownNames.begin(), kKnownNames.end()}; }

std::optional<std::string> environment_value(const char* name) {
  const char* raw = std::getenv(name);
  std::string value = trimmed(raw == nullptr ? "" : raw);
  if (value.empty()) return std::nullopt;
  return value;
}

void note_gloo_replaced() { gloo_replaced = true; }

bool parse_switch(const char* name, const std::optional<std::string>& value) {
  return parse_choice(name, value, kSwitchNames).value_or(0) % 2 == 1;
}

Settings read_settings() {
  static std::atomic<bool> names_checked{false};
  if (!names_checked.exchange(true)) warn_about_unknown_names();
  parse_accelerator_choice(environment_value(kAcceleratorSetting));
  log_level = kLogLevels.at(read_choice(kLog, kLogLevelNames).value_or(0));
  Settings settings;
  if (const auto isa = read_choice(kIsa, kIsaNames)) settings.isa = static_cast<Isa>(*isa);
  settings.job = environment_value(kJob).value_or("");
  settings.replace_gloo = read_switch(kReplaceGloo) || gloo_replaced;
  const std::string_view transport =
      kTransportNames.at(read_choice(kTransport, kTransportNames).value_or(0));
  settings.shared_memory = transport == "auto" || transport.starts_with("shm");
  if (transport.ends_with("tcp")) settings.fabric = Fabric::tcp;
  if (transport.ends_with("ucx")) settings.fabric = Fabric::ucx;
  settings.interface = read_interface(settings.replace_gloo);
  settings.ports = read_ports();
  settings.store = read_store();
  settings.elastic = read_switch(kElastic);
  settings.encrypt = read_switch(kEncrypt);
  settings.join = read_switch(kJoin);
  settings.heartbeat_limit = read_heartbeat_limit().value_or(settings.heartbeat_limit);
  if (const std::size_t threads = read_choice(kThreads, kThreadCounts).value_or(0); threads != 0) {
    settings.threads = static_cast<int>(threads);
  }
  return settings;
}

}  // namespace closeranks::internal
