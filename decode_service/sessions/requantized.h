// Stored KV that was computed with the worker's own checkpoint and --weights, but with weights from
// another run of the quantiser, such as that of another release.
//
// Such KV approximates the same unquantised model, yet is not what this worker would compute. So it
// is computed again wherever its tokens determine it. Where they do not, it is the only record of
// the session and is kept, but counts as edited: it is never shared, nor taken for its tokens' KV.
// KV that passes between running workers gets no such allowance.
#pragma once

#include <string>

#include "common/format/fingerprint.h"

namespace kvrelay {

// Fingerprint::quantization without the quantiser's version, such as "int4" or "none".
std::string WeightFormatOf(const Fingerprint& fingerprint);

// `stored`, with the quantiser of `ours` if both have the same weight format.
Fingerprint WithOurQuantizer(Fingerprint stored, const Fingerprint& ours);

// Warns that `what` keeps KV from the quantiser of `stored`.
void WarnOfKeptKv(const std::string& what, const Fingerprint& stored, const Fingerprint& ours);

}  // namespace kvrelay
