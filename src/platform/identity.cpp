#include "platform/identity.hpp"

#include <sys/stat.h>

#include <charconv>
#include <fstream>
#include <optional>
#include <stdexcept>

#include "base/hash.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

std::optional<int> read_number(const char* name) {
  const auto text = environment_value(name);
  if (!text) return std::nullopt;
  int number = 0;
  const char* end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, number);
  if (error != std::errc() || stop != end || number < 0) {
    throw std::invalid_argument(concat(name, " is '", *text, "', which is not a whole number"));
  }
  return number;
}

// Running such a job as many worlds of one would give wrong numbers without a word.
void refuse_other_launchers() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (read_number(name).value_or(1) > 1) {
      throw std::invalid_argument(
          concat(name, " shows a job of several ranks, but RANK and WORLD_SIZE are not set"));
    }
  }
}

std::string read_job() {
  std::string job = read_settings().job;
  if (job.empty() && !environment_value("MASTER_PORT")) {
    throw std::invalid_argument(
        "the ranks cannot find each other: set MASTER_PORT or CLOSERANKS_JOB to the same value on "
        "all of them, or start them with `closeranks run`");
  }
  for (const char* name : {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}) {
    job = concat(job, "/", environment_value(name).value_or(""));
  }
  return job;
}

}  // namespace

Identity identity_from_environment() {
  const auto rank = read_number("RANK");
  const auto size = read_number("WORLD_SIZE");
  if (!rank && !size) {
    refuse_other_launchers();
    return {};
  }
  if (!rank && size == 1) return {};
  if (!rank) throw std::invalid_argument("WORLD_SIZE is set but RANK is not");
  if (!size) throw std::invalid_argument("RANK is set but WORLD_SIZE is not");
  if (*rank >= *size) {
    throw std::invalid_argument(concat("RANK is ", *rank, ", but WORLD_SIZE is only ", *size));
  }
  if (read_number("LOCAL_WORLD_SIZE").value_or(*size) < *size) {
    throw std::invalid_argument(
        "LOCAL_WORLD_SIZE is below WORLD_SIZE, but all ranks must be on one host");
  }
  return {*rank, *size, *size == 1 ? "" : read_job()};
}

std::uint64_t host_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network_namespace {};
  stat("/proc/thread-self/ns/net", &network_namespace);
  return mix(hash_text(boot), network_namespace.st_ino);
}

}  // namespace closeranks::internal
