use std::fs;
use std::path::Path;

use pillion_schemas::text::LINE_LIMIT;
use pillion_schemas::{Reason, documents};

#[test]
fn committed_documents_match_the_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let documents = documents::all();
    if std::env::var_os("PILLION_REGENERATE").is_some() {
        for (path, text) in &documents {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
    }
    for (path, text) in &documents {
        let committed = fs::read_to_string(root.join(path)).unwrap_or_default();
        assert!(committed == *text, "{path} has drifted from the types; run `just generate`");
    }
    for file in fs::read_dir(root.join("schemas/json")).unwrap() {
        let path = format!("schemas/json/{}", file.unwrap().file_name().display());
        assert!(documents.iter().any(|(known, _)| *known == path), "{path} belongs to no kind");
    }
}

#[test]
fn every_fix_fits_into_a_hint() {
    for reason in Reason::ALL {
        assert!((1..=LINE_LIMIT).contains(&reason.fix().len()), "{reason}");
    }
}
