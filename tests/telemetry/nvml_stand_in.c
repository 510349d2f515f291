/* A stand-in for libnvidia-ml.so.1 with four GPUs. Every value depends on the GPU's index, and any call can be made to fail. */
#include <stdio.h>
#include <string.h>

typedef unsigned long long u64;
typedef struct { unsigned index; char failing[64]; int error; u64 seconds, reasons; } Gpu;
typedef struct { unsigned id, scope; long long time, latency; int type, status; u64 value; } Field;

static Gpu gpus[4] = {{0}, {1}, {2}, {3}};
static int init_error;

/* For the tests. An empty name fails every call. */
void fail_init(int error) { init_error = error; }
void fail(int index, const char *name, int error) { strcpy(gpus[index].failing, name); gpus[index].error = error; }
void throttle(int index, int reasons) { gpus[index].reasons = reasons; }
void run_for(int index, int seconds) { gpus[index].seconds += seconds; }

#define ANSWER(statement) { if (gpu->error && strstr(__func__, gpu->failing)) return gpu->error; statement; return 0; }

int nvmlInitWithFlags(unsigned flags) { return init_error; }
int nvmlInit(void) { return init_error; }
const char *nvmlErrorString(int error) { return "an error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return 0; }

int nvmlDeviceGetUUID(Gpu *gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08x-0000-0000-0000-000000000000", 0x11111111 * (gpu->index + 10));
    return 0;
}
int nvmlDeviceGetHandleByUUID(const char *wanted, Gpu **gpu) {
    char uuid[96];
    for (*gpu = gpus; *gpu < gpus + 4; ++*gpu) {
        nvmlDeviceGetUUID(*gpu, uuid, sizeof uuid);
        if (!strcmp(uuid, wanted)) return 0;
    }
    *gpu = &gpus[3]; /* which also answers as a MIG instance */
    return strcmp(wanted, "MIG-instance") ? 6 : 0;
}

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *rates) ANSWER(rates[0] = 90 + gpu->index; rates[1] = 5)
int nvmlDeviceGetMemoryInfo(Gpu *gpu, u64 *bytes) /* total, free, used */
    ANSWER(bytes[0] = 80ULL << 30; bytes[2] = (gpu->index + 1ULL) << 30; bytes[1] = bytes[0] - bytes[2])
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) ANSWER(*milliwatts = 100000 * (gpu->index + 1))
int nvmlDeviceGetTotalEnergyConsumption(Gpu *gpu, u64 *millijoules)
    ANSWER(*millijoules = (1ULL << 40) + gpu->seconds * 100000 * (gpu->index + 1))
int nvmlDeviceGetTemperature(Gpu *gpu, int sensor, unsigned *celsius) ANSWER(*celsius = sensor ? 0 : 60 + gpu->index)
int nvmlDeviceGetClockInfo(Gpu *gpu, int kind, unsigned *mhz) ANSWER(*mhz = 1000 * kind + gpu->index)
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *reasons) ANSWER(*reasons = gpu->reasons)
#ifndef OLD_DRIVER
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *gpu, u64 *reasons) ANSWER(*reasons = gpu->reasons)
#endif
int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int aggregate, u64 *count)
    ANSWER(*count = 7 + gpu->seconds * (uncorrected ? 1 : 3))
int nvmlDeviceGetPcieThroughput(Gpu *gpu, int received, unsigned *kb) ANSWER(*kb = received ? 8000 : 4000)
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) { /* this call reports errors field by field */
        field->status = gpu->error && strstr(__func__, gpu->failing) ? gpu->error : 0;
        field->type = 3;
        field->value = (gpu->seconds + 50) * (field->id == 138 ? 1000 : 2000) * (field->scope == -1u ? 18 : 1); /* KiB */
    }
    return 0;
}
