#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace closeranks::internal {

enum class Isa { portable, avx2, avx512, neon };

const char* name_of(Isa isa);

/// What carries bytes between ranks that do not use shared memory.
enum class Fabric { automatic, tcp, ucx };

/// Interfaces' names and addresses, as the user listed them. Empty if the user did not choose.
struct InterfaceChoice {
  std::string text;
  const char* variable = "CLOSERANKS_INTERFACE";
};

/// The CLOSERANKS_* environment variables.
struct Settings {
  std::optional<Isa> isa;
  std::string job;
  bool replace_gloo = false;
  bool shared_memory = true;
  Fabric fabric = Fabric::automatic;
  InterfaceChoice interface;
  std::vector<std::uint16_t> ports;  ///< Sorted. Empty if any port will do.
  std::string store;
  bool elastic = false;
  bool encrypt = false;
  bool join = false;
  std::optional<int> threads;
  std::chrono::duration<double> heartbeat_limit{10};
};

/// Warns about unknown names and throws std::invalid_argument for a bad value.
Settings read_settings();

/// For a setting that is on or off. Throws as read_settings() does.
bool parse_switch(const char* name, const std::optional<std::string>& value);

/// From now on the settings are read as under CLOSERANKS_REPLACE_GLOO=1.
void note_gloo_replaced();

/// A variable's value without surrounding spaces; nothing if it is unset or blank.
std::optional<std::string> environment_value(const char* name);

}  // namespace closeranks::internal
