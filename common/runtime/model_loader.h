#pragma once

#include "common/model/load.h"
