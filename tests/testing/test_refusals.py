"""What Apple's compiler refuses, each beside a twin that it accepts.

The kinds are from the Metal Shading Language specification (sections 1.5.4, 2 and 4, and the part
on SIMD-group functions), and from public reports of that compiler's errors.
"""

import re
from pathlib import Path

import pytest

from mlx_ops.testing.emulator import CompileError
from mlx_ops.testing.emulator.compiler import Compiler

# In a line, «A|B» is A in the refused kernel and B in its twin. Text before a `@` is the header.
STATEMENTS = """
«goto end; end:;|;»
«again:|» out[0] = 1;
«register|» int a = 0;
«thread_local|» int a = 0;
«static|» int a = 0;
«static|» const int a = 0;
bool a = «noexcept(x[0])|true»;
auto a = «new int|0»;
«delete out|»;
«try {} catch (...) {}|{}»
«throw 1|»;
auto a = «&typeid(int)|sizeof(int)»;
auto f = «[](float a) { return a; }|1.0f»;
if «constexpr|» (true) {}
struct A { «virtual|» void f() thread {} };@
struct A {}; struct B «: A|» {};@
«double|float» a = 0;
«long double|float» a = 0;
«long long|long» a = 0;
«unsigned long long|ulong» a = 0;
float a = «std::|»fabs(x[0]);
float a = «erf|exp»(x[0]);
float a = «expm1|exp»(x[0]);
float a = «expf|exp»(x[0]);
float «vertex|corner» = 0;
float «fragment|part» = 0;
float «kernel|weight» = 0;
float «half|middle» = 0;
float «device|gpu» = 0;
void «main|start»() {}@
«|device» const float* p = x;
float a = 0; «|thread» float& b = a;
float a = *(«|device» const float*)x;
float a = *reinterpret_cast<«|device» const float*>(x);
struct A { «|device» float* p; };@
float f(«|thread» const float* p) { return *p; }@
«|device» float* f(device float* p) { return p; }@
«threadgroup|device» float* p = out;
float a = *(«constant|device» const float*)x;
«|constant» float A = 1;@
constexpr «|constant» float A = 1;@
«device|constant» float A = 1;@
constant float A «|= 1»;@
«device|» float a = 0;
constant float A = 1;@ «A|out[0]» = 2;
«x|out»[0] = 1;
float a[«int(x[0])|4»];
bfloat a = «x[0]|bfloat(x[0])»;
bfloat a; a = «x[0]|bfloat(x[0])»;
bfloat f(float a) { return «a|bfloat(a)»; }@
void f(bfloat a) {}@ f(«x[0]|bfloat(x[0])»);
bfloat a = bfloat(x[0]); half b = «a|float(a)»;
half a = x[0]; bfloat b = «a|bfloat(float(a))»;
half4 a = 0; float4 b = «a|float4(a)»;
int4 a = 0; float4 b = «a|float4(a)»;
float4 a = 0; float b = «a|a.x»;
float4 a = float4(1.0f, 2.0f«|, 3.0f, 4.0f»);
float2 a = float2(1.0f, 2.0f«, 3.0f|»);
float2 a = 0; a.«z|y» = 1;
float2 a = 0; a.«xx|yx» = float2(1, 2);
float4 a = 0; a.xy = «float4|float2»(1);
float4 a = 0; float2 b = a.«xg|xy»;
float4 a = 0; float2 b = a.«lo|xy»;
float4 a = 0; auto p = &«a.xy|a»;
float a = as_type<float>(«half|int»(1));
float a = max(«0|0.0f», x[0]);
float a = min(x[0], «1|1.0f»);
float a = max(«half|float»(0), x[0]);
int a = max(1, «1u|1»);
float a = clamp(x[0], «0, 1|0.0f, 1.0f»);
auto a = simd_sum(«long|int»(1));
auto a = simd_shuffle_xor(«ulong|uint»(1), 1);
auto a = simd_broadcast(«true|1», 0);
auto a = simd_or(«1.0f|1»);
atomic<«short|int»> a;
atomic_fetch_add_explicit((device «float|atomic_float»*)out, 1.0f, memory_order_relaxed);
atomic_load_explicit((device atomic_int*)out, memory_order_«acquire|relaxed»);
threadgroup_barrier(«|mem_flags::mem_threadgroup»);
«__syncthreads()|threadgroup_barrier(mem_flags::mem_none)»;
"""
KINDS = STATEMENTS.strip().splitlines()


def source(kind, valid):
    header, _, body = re.sub("«(.*?)\\|(.*?)»", r"\2" if valid else r"\1", kind).rpartition("@")
    parameters = "const device float* x [[buffer(0)]], device float* out [[buffer(1)]]"
    return f"{header}\n[[kernel]] void planted({parameters}) {{\n{body}\n}}\n"


@pytest.fixture(scope="module")
def compiler(emulator, request):
    return Compiler(request.config.cache.mkdir("emulator"), None, portable=True)


def test_the_page_states_the_score():
    page = (Path(__file__).parents[2] / "docs/emulator.md").read_text("utf-8")
    assert f"all {len(KINDS)} of them" in page


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: re.sub("[«»]", "", kind))
def test_it_is_refused_and_its_twin_is_not(compiler, kind):
    compiler.library(source(kind, valid=True))
    with pytest.raises(CompileError):
        compiler.library(source(kind, valid=False))
