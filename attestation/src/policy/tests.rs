use crate::simulate::{Launch, Processor};
use crate::*;

#[test]
fn simulated_evidence_passes_the_default_policy_only_under_its_root() {
    let now = Timestamp::from_unix(1_800_000_000);
    let processor = Processor::from_bytes(&Processor::generate(now).unwrap().to_bytes()).unwrap();
    for measurement in [Measurement::Snp([1; 48]), Measurement::Tdx { mrtd: [1; 48], rtmrs: [None; 4] }] {
        let evidence = Evidence::from_parts(&processor.attest(&Launch::new(measurement), &[7; 64]).unwrap()).unwrap();
        let authenticator = Authenticator::new();
        let roots = Roots::vendors().with_simulated(processor.root(measurement.tee()));
        let genuine = authenticator.authenticate(&evidence, &roots, now).unwrap();
        Policy::default().appraise(&genuine, &Expected { report_data: [7; 64], measurement }).unwrap();
        let refusal = authenticator.authenticate(&evidence, &Roots::vendors(), now).unwrap_err();
        assert!(refusal.to_string().contains("--simulate"));
    }
}
