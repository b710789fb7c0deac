# The sources that `fairderm data get` knows. Addresses and checksums are as public code records
# them. A file without a checksum is checked by its size and zip CRCs, or is pinned by a commit.
format: 1
sources:
  isic2019:
    title: ISIC 2019 training set, 25,331 images (9.8 GB)
    licence: CC BY-NC 4.0
    credit: >-
      ViDIR Group, Medical University of Vienna (HAM10000); Hospital Clínic de Barcelona
      (BCN20000); the MSK data set
    address: https://isic-archive.s3.amazonaws.com/challenges/2019
    files:
      - path: ISIC_2019_Training_GroundTruth.csv
        checksum: md5:2c02bdcc6e7f36d355f4f86b210595ae
      - path: ISIC_2019_Training_Metadata.csv
        checksum: md5:8ca5fdef200ffd8579f48c823b504f7e
      - path: ISIC_2019_Training_Input.zip
        bytes: 9771618190
  isic2018:
    title: ISIC 2018 task 1, 2,594 images with lesion masks
    licence: see LICENSE.txt in the download
    credit: ISIC 2018 challenge; see ATTRIBUTION.txt in the download
    address: https://isic-archive.s3.amazonaws.com/challenges/2018
    files:
      - path: ISIC2018_Task1_Training_GroundTruth.zip
        checksum: sha256:99f8b2bb3c4d6af483362010715f7e7d5d122d9f6c02cac0e0d15bef77c7604c
      - path: ISIC2018_Task1-2_Training_Input.zip
        checksum: sha256:80f98572347a2d7a376227fa9eb2e4f7459d317cb619865b8b9910c81446675f
  artifact-labels:
    title: Artifact labels for 2,594 ISIC 2018 images
    licence: not stated by the authors
    credit: Bissoto, Valle and Avila (2020)
    address: https://raw.githubusercontent.com/alceubissoto/debiasing-skin/f93c8654f50c581544f32ad6b1450cb925a176ff/artefacts-annotation
    files:
      - path: isic_bias.csv
        checksum: sha256:04fbb74b44d33498afd41a66cfd73e500c2b197e540feb7f4a7553dc8023ddc8
  artifact-scores:
    title: Model-inferred artifact scores for 20,599 ISIC 2019 images
    licence: not stated by the authors
    credit: Bissoto et al. (2022)
    address: &artifact-paper https://raw.githubusercontent.com/alceubissoto/artifact-generalization-skin/54b20fbcd53524616f64bb5b9237eebc2cb270b8
    files:
      - path: isic_inferred_wocarcinoma.csv
        checksum: sha256:61177ded4dde99e167e33e3f7eb12de08aaff2b338f8fee41fe32418e9d0150a
  trap-sets:
    title: The 60 published trap splits
    licence: not stated by the authors
    credit: Bissoto et al. (2022)
    address: *artifact-paper
    files:
      - path: trap_sets/{part}_bias_{factor}_{run}.csv
        each:
          part: [train, val, test]
          factor: [0, 0.3, 0.5, 0.7, 0.9, 1]
          run: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
  ham10000:
    title: HAM10000, 10,015 images with lesion masks
    licence: CC BY-NC 4.0
    credit: Tschandl, Rosendahl and Kittler (2018)
    address: https://dataverse.harvard.edu/dataset.xhtml?persistentId=doi:10.7910/DVN/DBW86T
    request: Accept the terms, then download and unpack the images, segmentations and metadata
  isic-archive:
    title: Any selection from the ISIC Archive
    licence: CC0, CC BY or CC BY-NC, image by image
    credit: see attribution.txt in the export
    address: https://isic-archive.com
    request: Export it with `isic image download DIR` (the isic-cli package), or on the site
  ph2:
    title: PH2, 200 images with lesion masks
    licence: research and education only, no redistribution
    credit: Mendonça et al. (2013)
    address: https://www.fc.up.pt/addi/ph2%20database.html
    request: Register, then download and unpack PH2Dataset.rar
  derm7pt:
    title: Derm7pt, 1,011 cases with a dermoscopic and a clinical photograph
    licence: see the terms on its site
    credit: Kawahara et al. (2019)
    address: https://derm.cs.sfu.ca
    request: Ask for access, then download and unpack release_v0.zip
  pad-ufes-20:
    title: PAD-UFES-20, 2,298 phone photographs
    licence: CC BY 4.0
    credit: Pacheco et al. (2020)
    address: https://data.mendeley.com/datasets/zr7vgbcyr2/1
    request: Download it in a browser, and unpack the three zip files in images/ too
  fitzpatrick17k:
    title: Fitzpatrick17k, 16,577 clinical photographs with skin types
    licence: CC BY-NC-SA 3.0
    credit: Groh et al. (2021)
    address: https://github.com/mattgroh/fitzpatrick17k
    request: Take fitzpatrick17k.csv, and ask for the images at https://forms.gle/4fS35Kg8x9pkG2Bn9
