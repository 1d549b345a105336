// The keys of tokenizer_config.json that name a special token in every model.
#pragma once

#include <algorithm>
#include <string_view>

namespace kvrelay {

// They are in the order in which transformers gives ids to the tokens that have none.
inline constexpr std::string_view kTokenRoles[] = {
    "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"};

inline bool IsTokenRole(std::string_view key) { return std::ranges::count(kTokenRoles, key) > 0; }

}  // namespace kvrelay
