#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "platform/parsing.hpp"

namespace closeranks::internal {

using Environment = std::map<std::string, std::string>;

/// An environment, and the changes that are planned for it.
class Variables {
 public:
  explicit Variables(Environment given) : given_(std::move(given)) {}

  /// An empty value counts: CUDA_VISIBLE_DEVICES="" and JAX_PLATFORMS="" both mean something.
  bool has(const std::string& name) const { return given_.contains(name); }

  /// The given value without surrounding spaces; nothing if it is unset or blank.
  std::optional<std::string> value(const std::string& name) const {
    const std::string text = has(name) ? trimmed(given_.at(name)) : "";
    return text.empty() ? std::nullopt : std::optional(text);
  }

  /// Sets a variable unless the user has.
  void offer(const std::string& name, const std::string& text) {
    if (!has(name)) changes_[name] = text;
  }

  /// For a value that was meant for the whole host, and that each rank needs its own part of.
  void replace(const std::string& name, const std::string& text) {
    if (value(name) != text) changes_[name] = text;
  }

  const Environment& changes() const { return changes_; }

 private:
  Environment given_;
  Environment changes_;
};

}  // namespace closeranks::internal
