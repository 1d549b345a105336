#pragma once

#include "common/format/positions.h"
