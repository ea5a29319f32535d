from latentserve.kernels.triton.runtime.sass import Loop, inner_loops

NESTED = """
    /*0000*/       LDG.E.128 R4, desc[UR8][R2.64] ;                         /* 0x0000000802047981 */
    /*0010*/       HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
    /*0020*/   @P1 LDGSTS.E.BYPASS.LTC128B.128 [R3], desc[UR8][R2.64], P0 ;
    /*0030*/       LDG.E.U16 R5, desc[UR8][R2.64] ;
    /*0040*/       LDG.E R6, desc[UR8][R2.64+0x80] ;
    /*0050*/       LDGDEPBAR ;
    /*0060*/       LDS.128 R12, [R3] ;
    /*0070*/       HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24 ;
    /*0080*/       HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0 ;
    /*0090*/  @!P0 BRA 0x20 ;
    /*00a0*/   @P2 BRA 0x0 ;
    /*00b0*/       LDG.E R6, desc[UR8][R2.64] ;
    /*00c0*/   @P2 BRA 0xb0 ;
    /*00d0*/       HMMA.16816.F32.BF16 R8, R4, R6, R8 ;
    /*00e0*/       BRA.U UP0, 0xd0 ;
    /*00f0*/       EXIT ;
    /*0100*/       BRA 0x100;
"""


def test_only_the_innermost_tensor_core_loops_are_counted():
    # In the first, each of 128 threads loads 16 + 2 + 4 bytes, and the warpgroup multiplies 64 by 128 by 16.
    assert inner_loops(NESTED, num_warps=4) == [Loop(32, 2816, 262_144), Loop(8, 0, 16_384)]
