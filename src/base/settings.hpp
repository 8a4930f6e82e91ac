#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace closeranks::internal {

enum class Isa { portable, avx2, avx512, neon };

const char* name_of(Isa isa);

/// What carries bytes between ranks that do not use shared memory.
enum class Fabric { automatic, tcp, ucx };

/// The CLOSERANKS_* environment variables.
struct Settings {
  std::optional<Isa> isa;
  std::string job;
  bool replace_gloo = false;
  bool shared_memory = true;
  Fabric fabric = Fabric::automatic;
  std::string interface;
  std::string store;
  bool elastic = false;
  bool join = false;
  std::optional<int> threads;
  std::chrono::duration<double> heartbeat_limit{10};
};

/// Warns about unknown names and throws std::invalid_argument for a bad value.
Settings read_settings();

/// A variable's value without surrounding spaces; nothing if it is unset or blank.
std::optional<std::string> environment_value(const char* name);

}  // namespace closeranks::internal
