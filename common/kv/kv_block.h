#pragma once

#include "common/format/kv_block.h"
