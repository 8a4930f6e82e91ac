#pragma once

#include <optional>
#include <string_view>

namespace closeranks::internal {

/// A number, and a unit unless it is seconds: "10", "500ms", "2 MIN".
std::optional<double> parse_seconds(std::string_view text);

}  // namespace closeranks::internal
