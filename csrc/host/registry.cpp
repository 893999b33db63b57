#include "host/registry.h"

#include <array>
#include <bit>
#include <string_view>
#include <tuple>
#include <vector>

#include "host/error.h"

namespace fa {
namespace {

#define FA_ROLE_NAME(role, name) name,
constexpr std::array kRoleNames = {FA_ROLES(FA_ROLE_NAME)};
#undef FA_ROLE_NAME
constexpr std::array kElementNames = {"fp16", "bf16", "e4m3"};

using Index = std::array<std::array<std::vector<Entry>, kElementNames.size()>, kRoleNames.size()>;

std::string name_of(const Kernel& kernel) {
  using std::to_string;
  std::string name = std::string(kRoleNames[size_t(kernel.role)]) + '_' +
                     kElementNames[kernel.element] + "_d" + to_string(kernel.head_dim);
  if (kernel.value_dim != kernel.head_dim) name += 'v' + to_string(kernel.value_dim);
  if (kernel.modified) name += "_modified";
  if (kernel.biased) name += "_biased";
  return name + '_' + to_string(kernel.queries) + 'x' + to_string(kernel.keys);
}

Index make_index() {
  Index index;
  for (int i = 0; i < int(kGpuCode.kernels.size()); ++i) {
    const Kernel& kernel = kGpuCode.kernels[i].kernel;
    index[size_t(kernel.role)][kernel.element].push_back({kernel, name_of(kernel), i});
  }
  return index;
}

const std::vector<Entry>& entries(Role role, fa_element element) {
  static const Index index = make_index();
  return index[size_t(role)][element];
}

// A modified kernel of the portable family serves plain scores too, where it is the only one.
template <class Variant>
bool serves(const Variant& variant, const Needs& needs) {
  return variant.head_dim == needs.dim_class &&
         (variant.value_dim > variant.head_dim) == needs.latent &&
         (variant.value_dim >= variant.head_dim || needs.narrow_value) &&
         variant.modified >= needs.modified;
}

// Of the omitted variants that would serve, the one that the fewest flags stand against.
const OmittedVariant* find_omitted(Role role, const Needs& needs) {
  const std::string_view name = kRoleNames[size_t(role)];
  const auto length = [](const OmittedVariant& v) { return std::string_view(v.flags).size(); };
  const OmittedVariant* best = nullptr;
  for (const OmittedVariant& variant : kGpuCode.omitted) {
    const bool fits = variant.element == needs.element && serves(variant, needs) &&
                      name.starts_with(variant.source);
    if (fits && (!best || length(variant) < length(*best))) best = &variant;
  }
  return best;
}

}  // namespace

Needs coarse(Needs needs) {
  needs.dim_class = int(std::bit_ceil(unsigned(needs.dim_class)));
  needs.modified = false;
  return needs;
}

std::string kernel_names() {
  std::string names;
  for (const CompiledKernel& compiled : kGpuCode.kernels) names += name_of(compiled.kernel) + '\n';
  return names;
}

const Entry* try_kernel(Role role, const Needs& needs) {
  const auto rank = [&](const Entry& e) {
    return std::tuple(e.modified == needs.modified, -e.value_dim, e.queries == needs.queries,
                      e.shared_bytes);
  };
  const Entry* best = nullptr;
  for (const Entry& entry : entries(role, needs.element)) {
    const bool fits = serves(entry, needs) && entry.biased == needs.biased &&
                      entry.shared_bytes <= needs.shared_bytes;
    if (fits && (!best || rank(entry) > rank(*best))) best = &entry;
  }
  return best;
}

const Entry& find_kernel(Role role, const Needs& needs) {
  if (const Entry* entry = try_kernel(role, needs)) return *entry;
  const std::string lack = std::string("this build has no ") + kRoleNames[size_t(role)] +
                           " kernel for " + kElementNames[needs.element] + " at head size " +
                           std::to_string(needs.dim_class) +
                           (needs.modified ? " with modified scores" : "");
  if (const OmittedVariant* omitted = find_omitted(role, needs)) {
    throw Failure{FA_NOT_BUILT, lack + ": it was made with " + omitted->flags};
  }
  throw Failure{FA_NO_CODE, lack + " on this GPU"};
}

bool is_targeted(Role role, const Needs& needs) {
  return try_kernel(role, needs) || find_omitted(role, needs);
}

const Entry& support_kernel(Role role, fa_element element) { return entries(role, element).at(0); }

}  // namespace fa
