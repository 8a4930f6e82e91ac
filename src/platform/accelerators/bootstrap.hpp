#pragma once

#include <optional>
#include <string>
#include <vector>

#include "platform/accelerators/discovery.hpp"
#include "platform/accelerators/placement.hpp"
#include "platform/accelerators/variables.hpp"
#include "platform/launchers.hpp"
#include "platform/network/interfaces.hpp"

namespace closeranks::internal {

struct Bootstrap {
  Environment changes;
  std::optional<int> node;  ///< The NUMA node of the rank's chip, if it has one to itself.
  std::vector<std::string> warnings;
};

/// What a job on this host will use: nothing if the host should be left alone. A forced kind that
/// was not found has no chips.
std::optional<Accelerators> choose_accelerators(const std::vector<Accelerators>& found,
                                                const Variables& variables);

/// The variables that a rank needs before the vendor's runtime starts. It depends on its arguments
/// alone, and plans no change for an environment that has had its changes. Throws
/// std::invalid_argument if the ranks do not fit the chips.
Bootstrap plan_bootstrap(const Accelerators& accelerators, const std::vector<Interface>& interfaces,
                         const LocalPlace& place, Origin origin, Variables variables,
                         const std::string& version);

}  // namespace closeranks::internal
